"""The patches that only a CPU gets: its fastest matmuls for linear layers, and RMS norms in one pass over memory."""

from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn

from sennit.kernels.cpu import native
from sennit.kernels.cpu.matmul import tuned_linear
from sennit.kernels.cpu.norm import NativeRMSNorm
from sennit.model.linear import is_plain_linear
from sennit.model.patches import Forward, Patch, around_forward, replace_forward
from sennit.model.speed.norms import PlainNorm


def tune_linear_layers(model: nn.Module) -> None:
    for module in filter(is_plain_linear, model.modules()):
        replace_forward(module, Patch.KERNEL, partial(tuned_linear, module))


def fuse_norms_on_cpu(model: nn.Module, norms: Iterable[PlainNorm]) -> None:
    for plain in norms:
        norm = model.get_submodule(plain.path)
        around_forward(norm, Patch.KERNEL, _run_norm, norm, plain)


def _run_norm(norm: Any, plain: PlainNorm, own: Forward, /, *args: Any, **kwargs: Any) -> Any:
    input = args[0] if len(args) == 1 and not kwargs else None
    weight = norm.weight
    if not isinstance(input, Tensor) or input.shape[-1:] != weight.shape or not native.takes(input, weight):
        return own(*args, **kwargs)
    scale = weight.float() + plain.offset if plain.offset else weight.float()
    return NativeRMSNorm.apply(input, scale, plain.epsilon)
