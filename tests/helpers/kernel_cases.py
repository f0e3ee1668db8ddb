"""Random inputs for the expert kernel, and a way to run any path on them."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.nn.functional as F

from sennit.kernels.experts.activation import Activation, Gate, GatedSilu
from sennit.kernels.experts.operands import ExpertsSpec, Stacks

ACTIVATIONS = {
    "gated": (GatedSilu(), 2),
    "interleaved": (Activation(lambda first: first[:, ::2].clamp(max=1) * (first[:, 1::2] + 1)), 2),
    "clamped": (Activation.of(Gate(True, 1.7, 1.0)), 2),
    "ungated": (Activation(lambda first: F.relu(first) ** 2), 1),
}


def make_case(tokens, experts, k, kind="gated", transposed=False, biased=False, hidden=16, width=8, strays=1, rank=0):
    """With `strays`, some choices are for no expert. A `rank` adds low-rank updates, and needs `biased`."""
    torch.manual_seed(tokens + experts)
    activation, factor = ACTIVATIONS[kind]
    up = torch.randn(experts, factor * width, hidden) / hidden**0.5
    down = torch.randn(experts, hidden, width) / width**0.5
    stacks = [up.mT.contiguous(), down.mT.contiguous()] if transposed else [up, down]
    stacks += [torch.randn(experts, factor * width), torch.randn(experts, hidden)] if biased else []
    shapes = [(rank, hidden), (factor * width, rank), (rank, width), (hidden, rank)] if rank else []
    stacks += [torch.randn(experts, *shape) / 4 for shape in shapes]
    choices = torch.randint(0, experts + strays, (tokens, k))
    tensors = [torch.randn(tokens, hidden), torch.rand(tokens, k), *stacks]
    return choices, tensors, ExpertsSpec(activation, transposed), torch.randn(tokens, hidden)


@contextmanager
def small_trials(rows=24):
    """An operation's cases keep their widths, and have about this many rows."""
    sizes = [f"{name}.operation.TRIAL_TOKENS" for name in ("experts", "dispatch", "norm", "rope")]
    sizes += ["cross_entropy.operation.TRIAL_LOGITS", "lean_adamw.operation.TRIAL_ROWS"]
    with ExitStack() as patches:
        for size in sizes:
            patches.enter_context(mock.patch(f"sennit.kernels.{size}", rows))
        patches.enter_context(mock.patch("sennit.kernels.selection.trial.DIRTY_BYTES", 4))
        yield


def run_case(kernel, case, device="cpu", dtype=torch.float32):
    """The output and every gradient, in fp32."""
    choices, tensors, spec, to_output = case
    hidden, shares, *stacks = leaves = [tensor.to(device, dtype, copy=True).requires_grad_() for tensor in tensors]
    output = kernel(hidden, choices.to(device), shares, Stacks(*stacks), spec)
    output.backward(to_output.to(output))
    names = ["output", "hidden", "shares", *Stacks._fields]
    values = [output.detach(), *(leaf.grad for leaf in leaves)]
    return {name: value.float().cpu() for name, value in zip(names, values, strict=False)}
