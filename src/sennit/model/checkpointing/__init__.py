"""Activation checkpointing, and the offload of what it keeps."""
