"""Tensor parallelism: the ranks of a group each hold a slice of every attention, dense MLP, embedding and head."""
