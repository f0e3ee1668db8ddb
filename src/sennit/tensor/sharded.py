"""From a `Layout` and axis names to PyTorch's `DTensor`, and back."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from sennit.core.layout import Layout
from sennit.core.world import World, start_process_group
from sennit.errors import LayoutError
from sennit.options import one_of


def device_mesh(layout: Layout) -> DeviceMesh:
    """The layout's grid of ranks, with a dimension for each axis in its `order`. Every rank must call it."""
    if layout.ranks != (ranks := World.expected_size()):
        raise LayoutError(
            f"The layout has {layout.ranks} ranks, but the job has {ranks}. "
            f"Start {layout.ranks} ranks, or use offline_mesh to work without them."
        )
    device = World.join().device
    if not dist.is_initialized():
        # A DTensor needs a process group, even for one rank.
        start_process_group(store=dist.HashStore(), rank=0, world_size=1)
    return _mesh(layout, device.type)


@contextmanager
def offline_mesh(layout: Layout) -> Iterator[DeviceMesh]:
    """The layout's mesh with no ranks started. Shapes and placements are right on it, but no value is exchanged."""
    if dist.is_initialized():
        raise LayoutError("offline_mesh needs a process that has no process group. Use device_mesh in this one.")
    start_process_group("fake", store=dist.HashStore(), rank=0, world_size=layout.ranks)
    try:
        yield _mesh(layout, "cpu")
    finally:
        dist.destroy_process_group()


def shard(tensor: torch.Tensor, mesh: DeviceMesh, /, **dims: int) -> DTensor:
    """Cuts a tensor over the mesh: `dp=0` cuts its dimension 0 along the axis "dp". Other axes hold copies.

    A plain tensor gives a new leaf, with the values of the mesh's first rank. A `DTensor` is cut anew, differentiably.
    """
    require_mesh(mesh)
    cuts = {axis_index(mesh, axis): tensor_dim(tensor, dim) for axis, dim in dims.items()}
    placements = [Shard(cuts[index]) if index in cuts else Replicate() for index in range(mesh.ndim)]
    if isinstance(tensor, DTensor):
        return require_on(mesh, tensor).redistribute(mesh, placements)
    # A copy, because the first rank's values are broadcast into it.
    return distribute_tensor(tensor.detach().clone().requires_grad_(tensor.requires_grad), mesh, placements)


def sharded_dims(tensor: DTensor) -> dict[str, int]:
    """The keywords with which `shard` cuts a tensor this way."""
    if not isinstance(tensor, DTensor) or not (axes := tensor.device_mesh.mesh_dim_names):
        raise LayoutError(f"This {type(tensor).__name__} is not on a mesh with named axes. Pass one from shard.")
    return {axis: cut.dim for axis, cut in zip(axes, tensor.placements, strict=True) if isinstance(cut, Shard)}


def require_mesh(mesh: object) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise LayoutError(f"The mesh is a {type(mesh).__name__}. Pass a DeviceMesh, such as device_mesh(layout).")


def require_on(mesh: DeviceMesh, tensor: torch.Tensor) -> DTensor:
    if not isinstance(tensor, DTensor) or tensor.device_mesh != mesh:
        found = f"on the mesh {tensor.device_mesh.mesh.tolist()}" if isinstance(tensor, DTensor) else "on no mesh"
        raise LayoutError(f"The tensor is {found}, and must be on {mesh.mesh.tolist()}. Shard it over that mesh.")
    return tensor


def axis_index(mesh: DeviceMesh, axis: str | int) -> int:
    names = mesh.mesh_dim_names or ()
    if isinstance(axis, str) and axis in names:
        return names.index(axis)
    if isinstance(axis, int) and -mesh.ndim <= axis < mesh.ndim:
        return axis % mesh.ndim
    raise LayoutError(f"The mesh has no axis {axis!r}. Use {one_of(map(repr, (*names, *range(mesh.ndim))))}.")


def tensor_dim(tensor: torch.Tensor, dim: int) -> int:
    if type(dim) is not int or not -tensor.ndim <= dim < tensor.ndim:
        raise LayoutError(f"A tensor of shape {list(tensor.shape)} has no dimension {dim!r}. Use one that it has.")
    return dim % tensor.ndim


def _mesh(layout: Layout, device_type: str) -> DeviceMesh:
    return init_device_mesh(device_type, tuple(map(layout.size, layout.order)), mesh_dim_names=tuple(layout.order))
