"""Chooses a candidate for each operation, by trials on the GPU that will run it."""
