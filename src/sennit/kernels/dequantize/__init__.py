"""Quantized stacks of experts. `formats.py` has the formats and the reference, and the rest dequantizes on a GPU."""
