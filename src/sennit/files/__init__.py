"""Reads models, writes and reads checkpoints, and exports."""
