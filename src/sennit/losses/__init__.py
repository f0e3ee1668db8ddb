"""A class for each kind of loss. `base.py` says what one must do, and `choice.py` which one an engine gets.

The head is fused with the loss wherever it can be, so that the logits of a whole micro-batch never exist at once.
"""
