"""Sharded tensors, sub-meshes and tensor parallelism."""
