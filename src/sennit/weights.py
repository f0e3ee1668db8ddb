"""One record for each tensor of a model. Loading, sharding, clipping and export all work from these."""

import copy
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import nn

from sennit.region import Region
from sennit.world import Group


@dataclass(eq=False)
class Weight:
    """A parameter or a persistent buffer."""

    names: list[str]
    """More than one if it is tied. The first is the one that `named_parameters` gives."""
    slots: list[tuple[nn.Module, str]]
    shape: torch.Size
    dtype: torch.dtype
    """The type that it came in."""
    is_parameter: bool
    trainable: bool
    region: Region
    """The part that this rank stores."""
    keeps_digits: bool = False
    """Whether ZeRO leaves it whole, and it is fp32 in a pass and in an export, as a router's selection bias must be."""
    is_rounded_buffer: bool = False
    """Whether the model sees it in the type of a pass, as it sees parameters."""
    held: bool = True
    owned: bool = True
    """Of the ranks that store an element, exactly one owns it: it counts in the norm, and is exported, from there."""
    replicas: Group = field(default_factory=Group)
    """The ranks that need the same part for other tokens. ZeRO shards it over them."""
    summed_over: list[Group] = field(default_factory=list)
    """Further groups whose members each compute a share of the gradient."""
    master: torch.Tensor = field(init=False)
    """The stored part: a plain tensor, which the optimizer updates."""

    @property
    def name(self) -> str:
        return self.names[0]

    def type_in_pass(self, dtype: torch.dtype, otherwise: torch.dtype) -> torch.dtype:
        return dtype if (self.is_parameter or self.is_rounded_buffer) and not self.keeps_digits else otherwise

    @property
    def installed(self) -> torch.Tensor:
        """What the model sees."""
        return getattr(*self.slots[0])

    def install(self, tensor: torch.Tensor) -> None:
        if self.is_parameter and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, requires_grad=self.trainable)
        for module, attribute in self.slots:
            setattr(module, attribute, tensor)

    def narrow(self, dim: int, *runs: range) -> None:
        """Keeps only these positions along `dim`. Comes before any storage is allocated."""
        self.region = self.region.keep(dim, *runs)
        self.install(torch.empty(self.region.shape, dtype=self.dtype, device="meta"))

    def is_copied_over(self, group: Group, summed: bool = False) -> None:
        """Notes that all of `group` store this same part."""
        self.owned = self.owned and group.index == 0
        if summed and group.size > 1:
            self.summed_over.append(group)


class Source(Protocol):
    """Where the values of a model's weights come from."""

    def dtype(self, name: str) -> torch.dtype: ...

    def read(self, name: str, region: Region, stored: torch.Tensor) -> None: ...


def list_weights(model: nn.Module) -> list[Weight]:
    """In the order of `named_parameters`, then the buffers."""
    found: dict[int, Weight] = {}
    for table in ("_parameters", "_buffers"):
        for path, module in model.named_modules(remove_duplicate=False):
            for attribute, tensor in getattr(module, table).items():
                if tensor is None or attribute in module._non_persistent_buffers_set:
                    continue
                is_parameter, region = table == "_parameters", Region.whole(tensor.shape)
                new = Weight([], [], tensor.shape, tensor.dtype, is_parameter, tensor.requires_grad, region)
                weight = found.setdefault(id(tensor), new)
                weight.names.append(f"{path}.{attribute}" if path else attribute)
                weight.slots.append((module, attribute))
    return list(found.values())


def weights_in(module: nn.Module, weights: list[Weight]) -> list[Weight]:
    """The weights that no module outside `module` uses."""
    inside = set(module.modules())
    return [weight for weight in weights if weight.slots and all(owner in inside for owner, _ in weight.slots)]


def skeleton_of(model: nn.Module) -> nn.Module:
    """A copy of the model whose parameters have no values."""
    empty = {
        id(parameter): nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        for parameter in model.parameters()
    }
    return copy.deepcopy(model, empty)
