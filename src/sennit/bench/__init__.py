"""Measures a layout on this machine with random weights, beside stock transformers."""
