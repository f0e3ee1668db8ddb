"""Rotary position embeddings (RoPE), applied to queries and keys."""
