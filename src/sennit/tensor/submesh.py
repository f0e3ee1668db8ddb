"""Splits a sharded tensor into one tensor for each sub-mesh, and joins those again: on ranks, or in a traced graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.fx.experimental.proxy_tensor import make_fx

from sennit.errors import LayoutError
from sennit.tensor.sharded import axis_index, require_mesh, require_on, tensor_dim


class SubMeshes:
    """A mesh cut along `axis`, so that each sub-mesh holds one run of a tensor's dimension `dim`.

    A sub-mesh keeps the axis, with size 1. Making them makes process groups, so every rank must do it, and once.
    """

    def __init__(self, mesh: DeviceMesh, axis: str | int, dim: int = 0) -> None:
        require_mesh(mesh)
        self.mesh = mesh
        self.axis = axis_index(mesh, axis)
        self.dim = dim
        self.meshes = [
            DeviceMesh(mesh.device_type, ranks, mesh_dim_names=mesh.mesh_dim_names)
            for ranks in mesh.mesh.split(1, self.axis)
        ]
        self._own = mesh.get_local_rank(self.axis)
        self._in_graph = (mesh.mesh.flatten().tolist(), list(mesh.shape), self.axis, dim)

    def split(self, whole: Tensor) -> tuple[Tensor, ...]:
        """One tensor on each sub-mesh. A rank has the values of its own only. The backward is `join`."""
        tensor_dim(whole, self.dim)
        return _Split.apply(self, whole)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        """The parts end to end, on the whole mesh. The backward is `split`."""
        if len(parts) != len(self.meshes):
            raise LayoutError(f"There are {len(parts)} parts for {len(self.meshes)} sub-meshes. Pass one for each.")
        dim = tensor_dim(parts[0], self.dim)
        shapes = [part.shape for part in parts]
        wanted = _part_shapes(_joined_shape(shapes, dim), dim, len(parts))
        if shapes != wanted or len({part.dtype for part in parts}) > 1:
            raise LayoutError(
                f"Parts of {[(list(part.shape), part.dtype) for part in parts]} are not the shards of one tensor. "
                f"Use one type, and the shapes {[list(shape) for shape in wanted]}."
            )
        return _Join.apply(self, *parts)

    def _split(self, whole: Tensor) -> list[Tensor]:
        if not isinstance(whole, DTensor):
            return _split_op(whole, *self._in_graph)
        require_on(self.mesh, whole)
        dim = self.dim % whole.ndim
        joined, apart = self._placements(whole, dim)
        local = whole.redistribute(self.mesh, joined).to_local()
        shapes = _part_shapes(whole.shape, dim, len(self.meshes))
        return [
            _wrap(local if index == self._own else local.new_empty(0), mesh, apart, shapes[index])
            for index, mesh in enumerate(self.meshes)
        ]

    def _join(self, parts: Sequence[Tensor]) -> Tensor:
        if not any(isinstance(part, DTensor) for part in parts):
            return _join_op(list(parts), *self._in_graph)
        sharded = [require_on(mesh, part) for mesh, part in zip(self.meshes, parts, strict=True)]
        dim = self.dim % parts[0].ndim
        joined, apart = self._placements(sharded[0], dim)
        local = sharded[self._own].redistribute(placements=apart).to_local()
        return _wrap(local, self.mesh, joined, _joined_shape([part.shape for part in parts], dim))

    def _placements(self, like: DTensor, dim: int) -> tuple[list[Placement], list[Placement]]:
        """Of the whole and of a part, such that a rank holds the same values of both."""
        # An earlier axis that cut `dim` too would scatter a sub-mesh's run over the others.
        kept = [
            cut if isinstance(cut, Shard) and (cut.dim != dim or axis > self.axis) else Replicate()
            for axis, cut in enumerate(like.placements)
        ]
        before = kept[: self.axis]
        after = kept[self.axis + 1 :]
        return [*before, Shard(dim), *after], [*before, Replicate(), *after]


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sub_meshes: SubMeshes, whole: Tensor) -> tuple[Tensor, ...]:
        parts = sub_meshes._split(whole)
        ctx.sub_meshes = sub_meshes
        # Autograd's own zeros for an unused part would be on no mesh.
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*parts)
        return tuple(parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[None, Tensor]:
        parts = [torch.zeros_like(ctx.saved_tensors[i]) if each is None else each for i, each in enumerate(gradients)]
        return None, ctx.sub_meshes.join(parts)


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sub_meshes: SubMeshes, *parts: Tensor) -> Tensor:
        ctx.sub_meshes = sub_meshes
        return sub_meshes._join(parts)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.sub_meshes.split(gradients[0])


def _part_shapes(whole: torch.Size, dim: int, count: int) -> list[torch.Size]:
    """As `Shard` cuts: full runs first, so that the last may be short or empty."""
    run = -(-whole[dim] // count)
    lengths = (len(range(whole[dim])[index * run : (index + 1) * run]) for index in range(count))
    return [torch.Size((*whole[:dim], length, *whole[dim + 1 :])) for length in lengths]


def _joined_shape(parts: Sequence[torch.Size], dim: int) -> torch.Size:
    length = sum(part[dim] for part in parts if dim < len(part))
    return torch.Size((*parts[0][:dim], length, *parts[0][dim + 1 :]))


def _wrap(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: torch.Size) -> DTensor:
    copy = local.clone(memory_format=torch.contiguous_format)
    return DTensor.from_local(copy, mesh, placements, shape=shape, stride=torch.empty(shape, device="meta").stride())


# On plain tensors, split and join are operators, so that each is one node of a traced graph.
def _split_plain(whole: Tensor, ranks: list[int], mesh_shape: list[int], axis: int, dim: int) -> list[Tensor]:
    lengths = [shape[dim] for shape in _part_shapes(whole.shape, dim % whole.ndim, mesh_shape[axis])]
    return [part.clone(memory_format=torch.contiguous_format) for part in whole.split(lengths, dim)]


def _join_plain(parts: list[Tensor], ranks: list[int], mesh_shape: list[int], axis: int, dim: int) -> Tensor:
    return torch.cat(parts, dim)


_split_op = torch.library.custom_op("sennit::split", _split_plain, mutates_args=())
_join_op = torch.library.custom_op("sennit::join", _join_plain, mutates_args=())
_split_op.register_fake(_split_plain)
_join_op.register_fake(_join_plain)


def trace(function: Callable[..., Tensor], *inputs: DTensor) -> fx.GraphModule:
    """The graph of `function` and of its backward, for the inputs that require a gradient.

    `node.meta["meshes"]` has the ranks, and `node.meta["placements"]` the placements, of each of a node's results.
    """
    if not inputs or not all(isinstance(tensor, DTensor) for tensor in inputs):
        raise LayoutError("trace needs one or more inputs, all on a mesh. Pass each tensor through shard.")

    def forward_and_backward(*tensors: Tensor) -> tuple[Tensor | None, ...]:
        output = function(*tensors)
        leaves = [tensor for tensor in tensors if tensor.requires_grad]
        gradients = torch.autograd.grad(output, leaves, torch.ones_like(output), allow_unused=True) if leaves else ()
        return output, *gradients

    plain = [torch.empty(each.shape, dtype=each.dtype, requires_grad=each.requires_grad) for each in inputs]
    graph = make_fx(forward_and_backward, tracing_mode="fake")(*plain)
    with torch.no_grad():
        _Annotator(graph, inputs[0].device_mesh).run(*(torch.zeros_like(tensor) for tensor in inputs))
    return graph


class _Annotator(fx.Interpreter):
    """Runs a graph on sharded tensors, and notes on each node where DTensor put its results."""

    def __init__(self, graph: fx.GraphModule, like: DeviceMesh) -> None:
        super().__init__(graph)
        self._like = like

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target not in (torch.ops.sennit.split.default, torch.ops.sennit.join.default):
            return super().call_function(target, args, kwargs)
        value, ranks, mesh_shape, axis, dim = args
        grid = torch.tensor(ranks).view(mesh_shape)
        mesh = DeviceMesh(self._like.device_type, grid, mesh_dim_names=self._like.mesh_dim_names)
        sub_meshes = SubMeshes(mesh, axis, dim)
        return sub_meshes.split(value) if isinstance(value, Tensor) else sub_meshes.join(value)

    def run_node(self, node: fx.Node) -> Any:
        result = super().run_node(node)
        results = result if isinstance(result, list | tuple) else [result]
        sharded = [tensor for tensor in results if isinstance(tensor, DTensor)]
        node.meta["meshes"] = [tensor.device_mesh.mesh.tolist() for tensor in sharded]
        node.meta["placements"] = [tensor.placements for tensor in sharded]
        return result
