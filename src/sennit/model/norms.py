"""Gives a model's RMS norms a fused kernel, once a trial has shown that it computes the same."""

import copy
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sennit.core.weights import own_parameters
from sennit.kernels.cpu import native
from sennit.kernels.cpu.norm import NativeRMSNorm
from sennit.kernels.norm.operation import RMSNorm
from sennit.kernels.norm.reference import reference_rms_norm
from sennit.kernels.table import Kernel, KernelTable
from sennit.model.patches import Forward, Patch, wrap_forward

OFFSETS = (0.0, 1.0)
"""Gemma and Qwen3.5 multiply by 1 + weight."""


def fuse_norms_on_cpu(model: nn.Module, skeleton: nn.Module) -> None:
    for path, epsilon, offset in plain_norms(skeleton):
        norm = model.get_submodule(path)
        wrap_forward(norm, Patch.KERNEL, partial(partial, _on_cpu, norm, epsilon, offset))


def fuse_norms_on_gpu(model: nn.Module, skeleton: nn.Module, kernels: KernelTable, dtype: torch.dtype) -> None:
    for path, epsilon, offset in plain_norms(skeleton):
        norm, weight = model.get_submodule(path), own_parameters(skeleton.get_submodule(path))["weight"]
        kernel = kernels.kernel_for(RMSNorm(dtype, len(weight), epsilon, offset, weight.requires_grad))
        wrap_forward(norm, Patch.KERNEL, partial(partial, _on_gpu, norm, kernel, epsilon, offset))


def plain_norms(skeleton: nn.Module) -> Iterator[tuple[str, float, float]]:
    """The path, the epsilon and the offset of each norm that has the plain formula."""
    verdicts: dict[str, tuple[float, float] | None] = {}
    for path, twin in skeleton.named_modules():
        is_leaf = list(own_parameters(twin)) == ["weight"] and not [*twin.children(), *twin.buffers()]
        if is_leaf and "RMSNorm" in type(twin).__name__ and "forward" not in vars(twin):
            settings = {name: value for name, value in vars(twin).items() if not name.startswith("_")}
            if (kind := repr((type(twin), own_parameters(twin)["weight"].shape, settings))) not in verdicts:
                verdicts[kind] = _find_formula(twin, settings)
            if formula := verdicts[kind]:
                yield path, *formula


def _find_formula(norm: Any, settings: dict[str, Any]) -> tuple[float, float] | None:
    """The epsilon and the offset with which the plain formula gives the module's values and gradients."""
    generator = torch.Generator().manual_seed(0)
    weight = nn.Parameter(torch.randn(norm.weight.shape, generator=generator))
    # From rows that epsilon outweighs to rows that would meet any clamp.
    input = torch.randn(2, 6, weight.numel(), generator=generator) * torch.logspace(-5, 5, 6)[:, None]
    grad_output, twin = torch.randn(input.shape, generator=generator), copy.deepcopy(norm, {id(norm.weight): weight})

    @torch.enable_grad()
    def results(forward: Forward) -> list[Tensor]:
        output = forward(leaf := input.clone().requires_grad_())
        return [output, *torch.autograd.grad(output, [leaf, weight], grad_output)]

    def agree(ours: Tensor, theirs: Tensor) -> bool:
        return ours.shape == theirs.shape and bool(((ours - theirs).norm(dim=-1) <= 1e-5 * theirs.norm(dim=-1)).all())

    try:
        expected = [results(twin.train(training).forward) for training in (True, False)]
        if copy.deepcopy(twin).bfloat16()(input.bfloat16()).dtype != torch.bfloat16:
            return None
    except Exception:  # A norm that needs a gate, say, fails in a way of its own.
        return None
    epsilons = [value for name, value in settings.items() if "eps" in name and isinstance(value, float)]
    for epsilon, offset in itertools.product(epsilons if weight.ndim == 1 else (), OFFSETS):
        ours = results(lambda rows: reference_rms_norm(rows, weight + offset, epsilon))  # noqa: B023
        if all(all(map(agree, ours, theirs)) for theirs in expected):
            return epsilon, offset
    return None


def _on_cpu(norm: Any, epsilon: float, offset: float, own: Forward, /, *args: Any, **kwargs: Any) -> Any:
    input, weight = args[0] if len(args) == 1 and not kwargs else None, norm.weight
    if not isinstance(input, Tensor) or input.shape[-1:] != weight.shape or not native.takes(input, weight):
        return own(*args, **kwargs)
    return NativeRMSNorm.apply(input, weight.float() + offset if offset else weight.float(), epsilon)


def _on_gpu(
    norm: Any, kernel: Kernel, epsilon: float, offset: float, own: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    input, weight = args[0] if len(args) == 1 and not kwargs else None, norm.weight
    if type(input) is not Tensor or input.shape[-1:] != weight.shape or not input.is_cuda:
        return own(*args, **kwargs)
    if not input.dtype == weight.dtype == kernel.operation.dtype or torch.is_autocast_enabled("cuda"):
        return own(input)
    return kernel.implementation(input, weight, epsilon, offset)
