"""How one module is split: which slices a rank keeps, and where tensors cross between ranks."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

from sennit.kernels.adapted import AdaptedLinear
from sennit.tensor.boundaries import Exchange, enter, gather, leave, scatter


def is_linear(module: nn.Module) -> bool:
    """An nn.Linear or GPT-2's Conv1D, with a weight and a `forward` that nothing has replaced."""
    is_plain = module._parameters.get("weight") is not None and "forward" not in vars(module)
    return is_plain and (isinstance(module, nn.Linear) or hasattr(module, "nf"))


def output_dim(linear: nn.Module) -> int:
    return 0 if isinstance(linear, nn.Linear) else 1


def widths(linear: Any) -> tuple[int, int]:
    """Of the input and the output."""
    dim = output_dim(linear)
    return linear.weight.shape[1 - dim], linear.weight.shape[dim]


def joined(*paths: str) -> str:
    return ".".join(filter(None, paths))


@dataclass(frozen=True)
class Cut:
    """A dimension made of segments, each as (width, pieces). With fewer pieces than ranks, neighbours share one."""

    segments: tuple[tuple[int, int], ...]

    def is_shared(self, ranks: int) -> bool:
        return any(pieces < ranks for _, pieces in self.segments)

    def runs(self, index: int, ranks: int) -> list[range]:
        runs, start = [], 0
        for width, pieces in self.segments:
            first = start + index * pieces // ranks * (width // pieces)
            runs.append(range(first, first + width // pieces))
            start += width
        return runs

    def take(self, whole: torch.Tensor, dim: int, index: int, ranks: int) -> torch.Tensor:
        parts = [whole.narrow(dim, run.start, len(run)) for run in self.runs(index, ranks)]
        return torch.cat(parts, dim) if len(parts) > 1 else parts[0]


@dataclass(frozen=True)
class Split:
    """All names are relative to the module."""

    slices: Mapping[str, tuple[int, Cut]]
    """The parameters that a rank keeps a part of, and along which dimension."""
    entries: tuple[str, ...]
    """The modules whose inputs all ranks hold, and use for their own share."""
    row: str
    """The linear layer whose outputs are summed."""
    selected: Mapping[str, Cut]
    """Modules that stay whole, of whose output a rank uses a part: too few key-value heads to go round."""
    gathered: tuple[str, ...]
    """Norms that must see all heads."""
    attributes: Mapping[str, int]
    """Counts of heads, and widths, as a rank has them."""
    partial: frozenset[str] = field(default_factory=frozenset)
    """Whole parameters of whose gradient each rank computes a share. A trial finds them."""

    def install(self, module: nn.Module, exchange: Exchange) -> None:
        """Makes `module` compute one rank's share. The caller cuts the parameters."""
        for name in self.entries:
            module.get_submodule(name).register_forward_pre_hook(partial(_enter_all, exchange), with_kwargs=True)
        for name, cut in self.selected.items():
            module.get_submodule(name).register_forward_hook(
                lambda _, __, output, cut=cut: cut.take(output, -1, exchange.index, exchange.size).contiguous()
            )
        for norm in map(module.get_submodule, self.gathered):
            norm.register_forward_pre_hook(lambda _, inputs: (gather(inputs[0], exchange), *inputs[1:]))
            norm.register_forward_hook(lambda _, __, output: scatter(output, exchange))
        row = module.get_submodule(self.row)
        row.forward = partial(_sum_products, row, exchange)
        for path, value in self.attributes.items():
            _set_attribute(module, path, value)


def _enter_all(exchange: Exchange, _: nn.Module, args: Any, kwargs: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda tensor: enter(tensor, exchange), (args, kwargs))


def _sum_products(linear: Any, exchange: Exchange, input: torch.Tensor) -> torch.Tensor:
    part = F.linear(input, linear.weight.T if output_dim(linear) else linear.weight)
    total = leave(linear.add_update(part, input) if isinstance(linear, AdaptedLinear) else part, exchange)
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
