"""`sennit prune`: scores a model's experts on data, and writes a stock model with only the best of each layer.

`pruner.py` has the whole way. A smaller model is never imitated with masks. It is the source's tensors with some left
out (`tensors.py`), and that one description is both laid out for its held-out loss and written.
"""
