"""Checks of the Triton kernels that run alike in the interpreter and on a GPU."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import torch

from kernel_cases import make_case, run_case
from reference import assert_equal_tensors
from sennit.kernels.experts import grouped, triton_grouped
from sennit.kernels.experts.activation import GatedSilu
from sennit.kernels.experts.function import fused_experts
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import Stacks
from sennit.kernels.experts.reference import reference_experts
from sennit.kernels.experts.steps import Steps

TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
LAYERS = {
    "plain": {"tokens": 70, "experts": 4, "k": 2, "hidden": 64, "width": 32, "strays": 0},
    "one token": {"tokens": 1, "experts": 3, "k": 1, "strays": 0},
    "empty experts": {"tokens": 3, "experts": 16, "k": 2},
    "mostly for no expert": {"tokens": 20, "experts": 2, "k": 3, "strays": 6},
    "biased": {"tokens": 33, "experts": 5, "k": 3, "biased": True, "hidden": 24, "width": 40},
    "transposed": {"tokens": 33, "experts": 5, "k": 3, "biased": True, "transposed": True, "hidden": 40, "width": 24},
    "wider than a tile": {"tokens": 19, "experts": 3, "k": 2, "hidden": 264, "width": 520},
    "another activation": {"tokens": 33, "experts": 5, "k": 3, "kind": "ungated", "biased": True},
    "low rank": {"tokens": 33, "experts": 3, "k": 2, "biased": True, "rank": 8},
}
PRODUCT_LAYERS = LAYERS | {
    "experts of several tiles": {"tokens": 250, "experts": 2, "k": 2, "hidden": 72, "width": 136, "strays": 1},
    "more than eight tiles": {"tokens": 9, "experts": 11, "k": 3, "hidden": 136, "width": 72},
    "odd widths": {"tokens": 21, "experts": 3, "k": 2, "hidden": 13, "width": 7},
    "odd and transposed": {"tokens": 21, "experts": 3, "k": 2, "hidden": 67, "width": 69, "transposed": True},
    "odd rank": {"tokens": 21, "experts": 2, "k": 2, "biased": True, "transposed": True, "rank": 3},
    "one expert of width one": {"tokens": 5, "experts": 1, "k": 1, "hidden": 1, "width": 1},
    "interleaved": {"tokens": 21, "experts": 3, "k": 2, "kind": "interleaved"},
    "all for no expert": {"tokens": 2, "experts": 2, "k": 1, "strays": 10**6, "biased": True},
    "no tokens": {"tokens": 0, "experts": 2, "k": 2},
}
"""Triton's products also take what `grouped_mm` does not."""


@contextmanager
def products_of(owner):
    """Sends the grouped path to the products of "torch" or of "triton", on any device."""
    backend = {"torch": grouped, "triton": triton_grouped}[owner]
    with (
        mock.patch.object(triton_grouped, "supports", return_value=owner == "triton"),
        mock.patch.object(grouped, "supports", return_value=owner == "torch"),
        mock.patch.object(backend, "forward", wraps=backend.forward) as forward,
    ):
        yield
    assert forward.called


def rounded_case(dtype, **sizes):
    choices, tensors, spec, to_output = make_case(**sizes)
    return choices, [tensor.to(dtype).float() for tensor in tensors], replace(spec, kernels="triton"), to_output


def check_layer(name, dtype, device, knows_routed, products="torch"):
    """Forward and backward of the grouped path, against plain autograd on the same rounded inputs."""
    from sennit.kernels.experts.triton_steps import TritonSteps

    choices, *_ = case = rounded_case(dtype, **PRODUCT_LAYERS[name])
    routed = int((choices < PRODUCT_LAYERS[name]["experts"]).sum()) if knows_routed else None
    with (
        products_of(products),
        mock.patch.object(TritonSteps, "combine", autospec=True, side_effect=TritonSteps.combine) as combine,
    ):
        got = run_case(lambda *inputs: fused_experts(*inputs, routed), case, device, dtype)
    assert combine.call_count == 2
    assert_equal_tensors(got, run_case(reference_experts, case), TOLERANCE[dtype])
    assert not got["up"][[expert for expert in range(len(got["up"])) if expert not in choices]].any()


def check_main_grads(dtype, device):
    """Triton's products overwrite the buffers in a step's first pass, add in the next, and wait when deferred."""
    _, tensors, spec, _ = rounded_case(dtype, tokens=9, experts=3, k=1)
    hidden, shares, *weights = (tensor.to(device, dtype).requires_grad_() for tensor in tensors)
    sums = tuple(MainGrad(weight.float()) for weight in weights)
    for main_grad in sums:
        main_grad.buffer.fill_(torch.nan)

    def run(*experts):
        for expert in experts:
            choices = torch.full((9, 1), expert, device=device)
            with products_of("triton"):
                fused_experts(
                    hidden, choices, shares, Stacks(*weights), replace(spec, main_grads=sums)
                ).sum().backward()
        return [main_grad.buffer.clone() for main_grad in sums]

    once = run(1)
    exact = Stacks(*(tensor.detach().requires_grad_() for tensor in tensors[2:]))
    reference_experts(tensors[0], torch.full((9, 1), 1), tensors[1], exact, spec).sum().backward()
    assert_equal_tensors(dict(enumerate(once)), dict(enumerate(weight.grad for weight in exact[:2])), TOLERANCE[dtype])
    assert all(weight.grad is None for weight in weights) and not any(total[[0, 2]].any() for total in once)
    # The sums were never rounded to 16 bits.
    assert not any(torch.equal(total, total.half().float()) for total in once)
    queue = []
    for main_grad in sums:
        main_grad.deferred = queue
    assert all(map(torch.equal, run(1), once)) and len(queue) == 2
    for work in queue:
        work()
    torch.testing.assert_close([main_grad.total() for main_grad in sums], [2 * total for total in once])
    for main_grad in sums:
        main_grad.deferred = None
        main_grad.reset()
    assert all(map(torch.equal, run(1), once))


def check_steps(rows, width, k, dtype, device):
    """Each kernel alone, also at widths that the grouped product does not take, and on inputs with gaps."""
    from sennit.kernels.experts.triton_steps import TritonSteps

    torch.manual_seed(rows + width)
    first, shares, gradient = (torch.randn(rows, n + 1).to(dtype) for n in (2 * width, 1, width))
    first[0, 1] = -100  # exp overflows.
    places = torch.randint(-1, rows, (rows + 2, k))

    def run(steps, to):
        values, weights, source = (to(tensor)[:, 1:] for tensor in (first, shares, gradient))
        indices = places.to(values.device)
        results = [steps.gather(source, indices[:, 0].clamp(min=0)), steps.combine(source, indices)]
        results += [steps.activate(values, weights), *steps.activate_backward(values, weights, source.clone())]
        return {place: result.float().cpu() for place, result in enumerate(results)}

    got = run(TritonSteps(GatedSilu()), lambda tensor: tensor.to(device))
    assert_equal_tensors(got, run(Steps(GatedSilu()), torch.Tensor.float), TOLERANCE[dtype])
