"""Moves weights and training state between the ranks and whole tensors or files."""
