"""Sharded tensors, sub-meshes and tensor parallelism."""

from sennit.tensor.sharded import device_mesh, offline_mesh, shard, sharded_dims
from sennit.tensor.submesh import SubMeshes, trace

__all__ = ["SubMeshes", "device_mesh", "offline_mesh", "shard", "sharded_dims", "trace"]
