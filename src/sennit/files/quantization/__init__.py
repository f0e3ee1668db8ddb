"""Quantized model files: which format a config names, how its tensors are read, and how an export writes them."""
