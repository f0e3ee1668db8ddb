"""One record for each tensor of a model. Loading, sharding, clipping and export all work from these."""

import copy
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import nn

from sennit.core.region import Box, Region
from sennit.core.torch_private import unsaved_buffers
from sennit.core.world import Group

if TYPE_CHECKING:
    from sennit.kernels.dequantize.formats import QuantFormat
    from sennit.kernels.dequantize.rounding import FakeQuant

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
QUANTIZED_BYTES = torch.float32
"""The type that a quantized stack's bytes go under.

torch 2.11's FSDP takes no integers. CUDA's multi-tensor copy takes a 16-bit float through fp32 and back, which turns
every pattern that reads as NaN into one and the same. It leaves fp32 alone.
"""


class Values(Protocol):
    """A tensor, or what stands for one that is stored in another form."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, index: Box, /) -> torch.Tensor: ...

    def __setitem__(self, index: Box, values: torch.Tensor, /) -> None: ...


class Role(Enum):
    TRAINED = auto()
    FROZEN = auto()
    BUFFER = auto()


class Precision(Enum):
    """The type that the model sees a weight in."""

    OF_PASS = auto()
    """That of `precision`. It is the rule for parameters."""
    OWN = auto()
    """It is not rounded. That is the rule for buffers."""
    FP32 = auto()
    """Also in an export, and ZeRO leaves it whole. A router's selection bias needs this."""


class Holding(Enum):
    """Of the ranks that store an element, exactly one owns it. It counts in the norm, and is exported, from there."""

    OWNER = auto()
    REPLICA = auto()
    ABSENT = auto()


class Residence(Enum):
    """Where a rank keeps its part. Only `offload` moves any from the device."""

    DEVICE = auto()
    MASTER_ON_HOST = auto()
    """The master weight, and any gradient sum and optimizer state, lie in host memory."""
    PAGED = auto()
    """The working copy exists only while its block runs, and is made from a master weight on the device."""
    PAGED_FROM_HOST = auto()
    """Both."""


@dataclass(eq=False)
class Weight:
    """A parameter or a persistent buffer, and this rank's part of it."""

    # What the model says.
    names: list[str]
    """More than one if it is tied. The first is the one that `named_parameters` gives."""
    slots: list[tuple[nn.Module, str]]
    """The module and the attribute for each of `names`."""
    shape: torch.Size
    dtype: torch.dtype
    """The type that it came in."""
    role: Role
    precision: Precision

    # What the plans decide.
    region: Region
    """The part that this rank stores."""
    holding: Holding = Holding.OWNER
    is_expert: bool = False
    replicas: Group = field(default_factory=Group)
    """The ranks that need the same part for other tokens. ZeRO shards it over them."""
    summed_over: list[Group] = field(default_factory=list)
    """The groups over which the gradient is all-reduced, apart from what FSDP reduces."""
    gathered_shape: torch.Size | None = None
    """If FSDP manages it, the shape that a pass sees: that of `region` before ZeRO cut it."""
    residence: Residence = Residence.DEVICE
    quant_format: "QuantFormat | None" = None
    """If it is a frozen stack of experts that is stored in 4 or 8 bits."""
    fake_quant: "FakeQuant | None" = None
    """With `qat`: how a pass rounds it."""
    may_split: bool = False
    """Whether the optimizer can update a master weight whose upper half is the working copy."""

    # What its store allocates.
    master: torch.Tensor = field(init=False)
    """The stored part: a plain tensor, which the optimizer updates."""
    values: Values = field(init=False)
    """Reads and writes the stored part's values. It is `master` itself, unless that is quantized or split."""

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def is_parameter(self) -> bool:
        return self.role is not Role.BUFFER

    @property
    def trainable(self) -> bool:
        return self.role is Role.TRAINED

    @property
    def keep_in_fp32(self) -> bool:
        return self.precision is Precision.FP32

    @property
    def held(self) -> bool:
        return self.holding is not Holding.ABSENT

    @property
    def owned(self) -> bool:
        return self.holding is Holding.OWNER

    @property
    def is_on_host(self) -> bool:
        return self.residence in (Residence.MASTER_ON_HOST, Residence.PAGED_FROM_HOST)

    @property
    def is_paged(self) -> bool:
        return self.residence in (Residence.PAGED, Residence.PAGED_FROM_HOST)

    def type_in_pass(self, dtype: torch.dtype, otherwise: torch.dtype) -> torch.dtype:
        if self.quant_format:
            return QUANTIZED_BYTES
        return dtype if self.precision is Precision.OF_PASS else otherwise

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
        """Keeps only these positions along `dim`. Only the record changes: storage is allocated from it later."""
        self.region = self.region.keep(dim, *runs)

    def replicate_over(self, group: Group, summed: bool = False) -> None:
        """Notes that all of `group` store this same shard. With `summed`, their gradients need an all-reduce."""
        if self.owned and group.index > 0:
            self.holding = Holding.REPLICA
        if summed and group.size > 1:
            self.summed_over.append(group)


class Source(Protocol):
    """Where the values of a model's weights come from."""

    def dtype(self, name: str) -> torch.dtype: ...

    def read(self, name: str, region: Region, stored: torch.Tensor) -> None: ...


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Without those of its children."""
    return dict(module.named_parameters(recurse=False, remove_duplicate=False))


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return dict(module.named_buffers(recurse=False, remove_duplicate=False))


def list_weights(model: nn.Module) -> list[Weight]:
    """In the order of `named_parameters`, then the buffers."""
    found: dict[int, Weight] = {}
    for tensors_of in (own_parameters, own_buffers):
        for path, module in model.named_modules(remove_duplicate=False):
            for attribute, tensor in tensors_of(module).items():
                if attribute in unsaved_buffers(module):
                    continue
                weight = found.setdefault(id(tensor), _record_of(tensor, is_parameter=tensors_of is own_parameters))
                weight.names.append(f"{path}.{attribute}" if path else attribute)
                weight.slots.append((module, attribute))
    return list(found.values())


def _record_of(tensor: torch.Tensor, is_parameter: bool) -> Weight:
    role = Role.BUFFER
    precision = Precision.OWN
    if is_parameter:
        role = Role.TRAINED if tensor.requires_grad else Role.FROZEN
        precision = Precision.OF_PASS
    return Weight([], [], tensor.shape, tensor.dtype, role, precision, Region.whole(tensor.shape))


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
