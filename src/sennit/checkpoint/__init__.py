"""Moves weights between the ranks and whole tensors or files."""
