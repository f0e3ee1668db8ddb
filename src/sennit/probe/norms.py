"""Finds the RMS norms that have the plain formula, and so may be given a fused kernel."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sennit.core.weights import own_parameters
from sennit.kernels.norm.reference import reference_rms_norm
from sennit.model.patches import Forward
from sennit.model.speed.norms import PlainNorm
from sennit.probe.rule import Unfit, Verdict, trial

OFFSETS = (0.0, 1.0)
"""Gemma and Qwen3.5 multiply by 1 + weight."""


def find_plain_norms(skeleton: nn.Module) -> Iterator[PlainNorm]:
    """Of norms that are alike, one is tried."""
    verdicts: dict[str, Verdict[tuple[float, float]]] = {}
    for path, norm in skeleton.named_modules():
        is_leaf = list(own_parameters(norm)) == ["weight"] and not [*norm.children(), *norm.buffers()]
        if not (is_leaf and "RMSNorm" in type(norm).__name__ and "forward" not in vars(norm)):
            continue
        weight = own_parameters(norm)["weight"]
        settings = {name: value for name, value in vars(norm).items() if not name.startswith("_")}
        kind = repr((type(norm), weight.shape, settings))
        if kind not in verdicts:
            verdicts[kind] = _has_plain_formula(norm, settings)
        if verdicts[kind]:
            yield PlainNorm(path, len(weight), weight.requires_grad, *verdicts[kind].evidence)


@trial
def _has_plain_formula(norm: Any, settings: dict[str, Any]) -> tuple[float, float]:
    """Finds the epsilon and the offset with which the plain formula gives the module's values and gradients."""
    generator = torch.Generator().manual_seed(0)
    weight = nn.Parameter(torch.randn(norm.weight.shape, generator=generator))
    # From rows that epsilon outweighs to rows that would meet any clamp.
    input = torch.randn(2, 6, weight.numel(), generator=generator) * torch.logspace(-5, 5, 6)[:, None]
    grad_output = torch.randn(input.shape, generator=generator)
    twin = copy.deepcopy(norm, {id(norm.weight): weight})

    @torch.enable_grad()
    def results(forward: Forward) -> list[Tensor]:
        leaf = input.clone().requires_grad_()
        output = forward(leaf)
        return [output, *torch.autograd.grad(output, [leaf, weight], grad_output)]

    expected = [results(twin.train(training).forward) for training in (True, False)]
    if weight.ndim != 1 or copy.deepcopy(twin).bfloat16()(input.bfloat16()).dtype != torch.bfloat16:
        raise Unfit("its weight has another shape, or its output another type")
    epsilons = [value for name, value in settings.items() if "eps" in name and isinstance(value, float)]
    for epsilon, offset in itertools.product(epsilons, OFFSETS):
        ours = results(lambda rows: reference_rms_norm(rows, weight + offset, epsilon))  # noqa: B023
        if all(all(map(_agree, ours, theirs)) for theirs in expected):
            return epsilon, offset
    raise Unfit("it has another formula")


def _agree(ours: Tensor, theirs: Tensor) -> bool:
    return ours.shape == theirs.shape and bool(((ours - theirs).norm(dim=-1) <= 1e-5 * theirs.norm(dim=-1)).all())
