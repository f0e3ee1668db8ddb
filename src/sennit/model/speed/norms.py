"""Gives an RMS norm the GPU's fused kernel. `probe/norms.py` finds the norms whose formula that kernel has."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sennit.kernels.norm.operation import RMSNorm
from sennit.kernels.table import Kernel, KernelTable
from sennit.model.patches import Forward, Patch, around_forward


class PlainNorm(NamedTuple):
    """A module that computes `input / sqrt(mean(input ** 2) + epsilon) * (weight + offset)`."""

    path: str
    width: int
    trains: bool
    epsilon: float
    offset: float


def fuse_norm(model: nn.Module, plain: PlainNorm, kernels: KernelTable, dtype: torch.dtype) -> None:
    norm = model.get_submodule(plain.path)
    kernel = kernels.kernel_for(RMSNorm(dtype, plain.width, plain.epsilon, plain.offset, plain.trains))
    around_forward(norm, Patch.KERNEL, _run, norm, plain, kernel)


def _run(norm: Any, plain: PlainNorm, kernel: Kernel, own: Forward, /, *args: Any, **kwargs: Any) -> Any:
    """Any call that is not like the trial's goes to the module's own `forward`."""
    input = args[0] if len(args) == 1 and not kwargs else None
    weight = norm.weight
    if type(input) is not Tensor or input.shape[-1:] != weight.shape or not input.is_cuda:
        return own(*args, **kwargs)
    if not input.dtype == weight.dtype == kernel.operation.dtype or torch.is_autocast_enabled("cuda"):
        return own(input)
    return kernel.implementation(input, weight, plain.epsilon, plain.offset)
