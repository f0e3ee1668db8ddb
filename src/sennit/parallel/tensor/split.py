"""How one module is split: which slices a rank keeps, and where tensors cross between ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sennit.core.collectives import Peers, copy_to, gather_from, reduce_from, scatter_to
from sennit.core.torch_private import tree_map_only
from sennit.model.linear import output_dim
from sennit.model.lora.layers import AdaptedLinear
from sennit.model.patches import Patch, replace_forward


@dataclass(frozen=True)
class Partition:
    """A dimension made of segments, each as (width, pieces). With fewer pieces than ranks, neighbours share one."""

    segments: tuple[tuple[int, int], ...]

    def is_shared(self, ranks: int) -> bool:
        return any(pieces < ranks for _, pieces in self.segments)

    def runs(self, index: int, ranks: int) -> list[range]:
        runs = []
        start = 0
        for width, pieces in self.segments:
            first = start + index * pieces // ranks * (width // pieces)
            runs.append(range(first, first + width // pieces))
            start += width
        return runs

    def take(self, whole: torch.Tensor, dim: int, index: int, ranks: int) -> torch.Tensor:
        parts = [whole.narrow(dim, run.start, len(run)) for run in self.runs(index, ranks)]
        return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


@dataclass(frozen=True)
class ModuleSplit:
    """All names are relative to the module."""

    slices: Mapping[str, tuple[int, Partition]]
    """The parameters that a rank keeps a part of, and along which dimension."""
    entries: tuple[str, ...]
    """The modules whose inputs are replicated, so that their input gradients are all-reduced."""
    row: str
    """The row-parallel linear layer, whose output is all-reduced."""
    selected: Mapping[str, Partition]
    """Modules that stay whole, of whose output a rank uses a part: too few key-value heads to go round."""
    gathered: tuple[str, ...]
    """Norms over all heads, whose input is all-gathered first."""
    attributes: Mapping[str, int]
    """Counts of heads, and widths, as a rank has them."""
    partial: frozenset[str] = field(default_factory=frozenset)
    """Whole parameters of whose gradient each rank computes a share. A trial finds them."""

    def install(self, module: nn.Module, peers: Peers) -> None:
        """Makes `module` compute one rank's share. The caller cuts the parameters."""
        for name in self.entries:
            module.get_submodule(name).register_forward_pre_hook(partial(_copy_inputs_to, peers), with_kwargs=True)
        for name, cut in self.selected.items():
            module.get_submodule(name).register_forward_hook(
                lambda _, __, output, cut=cut: cut.take(output, -1, peers.index, peers.size).contiguous()
            )
        for norm in map(module.get_submodule, self.gathered):
            norm.register_forward_pre_hook(lambda _, inputs: (_all_gather_heads(peers, inputs[0]), *inputs[1:]))
            norm.register_forward_hook(lambda _, __, output: scatter_to(peers, output, -1))
        row = module.get_submodule(self.row)
        replace_forward(row, Patch.SHARDING, partial(_row_parallel_linear, row, peers))
        for path, value in self.attributes.items():
            _set_attribute(module, path, value)


def _all_gather_heads(peers: Peers, part: torch.Tensor) -> torch.Tensor:
    return gather_from(peers, part, -1, [part.shape[-1]] * peers.size)


def _copy_inputs_to(peers: Peers, _: nn.Module, args: Any, kwargs: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: copy_to(peers, tensor), (args, kwargs))


def _row_parallel_linear(linear: Any, peers: Peers, input: torch.Tensor) -> torch.Tensor:
    part = F.linear(input, linear.weight.T if output_dim(linear) else linear.weight)
    total = reduce_from(peers, linear.add_update(part, input) if isinstance(linear, AdaptedLinear) else part)
    return total if linear.bias is None else total + linear.bias.to(total.dtype)


def _set_attribute(module: nn.Module, path: str, value: int) -> None:
    owner, _, name = path.rpartition(".")
    parent, _, last = owner.rpartition(".")
    if last != "config":
        setattr(module.get_submodule(owner), name, value)
        return
    attributes = vars(module.get_submodule(parent))
    attributes["config"] = _LocalConfig(attributes["config"], name, value)


class _LocalConfig:
    """One module's view of the model's config, with one value changed. The config itself is exported, so it stays."""

    def __init__(self, config: Any, name: str, value: int) -> None:
        vars(self).update({"_whole": config, name: value})

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_whole"), name)
