"""Dequantizing stacks of experts on a GPU. The formats, and the reference, are in `kernels/packing.py`."""
