"""Packed rows: runs a stock model so that each document in a row gets the result that it would get alone.

Only two kinds of module let one token see another. Attention gets a kernel that knows the documents' borders
(`attention.py`). Any other, such as Mamba or a convolution, is a mixer, and runs once for each document (`mixers.py`).
`runner.py` switches both on for a pass, and `documents.py` says where the borders are. Documents that start
alike run as one row that has their common tokens once (`tree.py`).
"""
