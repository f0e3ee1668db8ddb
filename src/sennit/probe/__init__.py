"""Trials: what can only be learned of a model by running it.

Nothing is trusted for its name. Before Sennit splits a module, packs rows or swaps in a kernel, a trial here compares
that with the original. Trials run on cheap copies: a ghost has the real shapes and no values (`ghost.py`), and a twin
has real values and small shapes (`twin.py`). All obey the one rule in `rule.py`.
"""
