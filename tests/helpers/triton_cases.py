"""Checks of the Triton kernels that run alike in the interpreter and on a GPU."""

from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from kernel_cases import make_case, run_case, small_trials
from reference import assert_equal_tensors
from sennit.kernels.dequantize.formats import QuantizedStack
from sennit.kernels.experts.function import fused_experts
from sennit.kernels.experts.grouped import GroupedBackend
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import Stacks
from sennit.kernels.experts.reference import reference_experts
from sennit.kernels.experts.tiles import tiles_for
from sennit.kernels.selection.trial import describe_difference
from sennit.kernels.table import Gpu

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is made for Linux only")
H100 = Gpu("H100", (9, 0))
TOLERANCE = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
LAYERS = {
    "plain": {"tokens": 70, "experts": 4, "k": 2, "hidden": 64, "width": 32, "strays": 0},
    "one token": {"tokens": 1, "experts": 3, "k": 1, "strays": 0},
    "empty experts": {"tokens": 3, "experts": 16, "k": 2},
    "mostly for no expert": {"tokens": 20, "experts": 2, "k": 3, "strays": 6},
    "biased": {"tokens": 33, "experts": 5, "k": 3, "biased": True, "hidden": 24, "width": 40},
    "transposed": {"tokens": 33, "experts": 5, "k": 3, "biased": True, "transposed": True, "hidden": 40, "width": 24},
    "wider than a tile": {"tokens": 19, "experts": 2, "k": 2, "hidden": 264, "width": 136},
    "another activation": {"tokens": 33, "experts": 5, "k": 3, "kind": "ungated", "biased": True},
    "clamped": {"tokens": 33, "experts": 3, "k": 2, "kind": "clamped", "biased": True, "transposed": True, "width": 72},
    "low rank": {"tokens": 33, "experts": 3, "k": 2, "biased": True, "rank": 8},
    "odd rank": {"tokens": 21, "experts": 2, "k": 2, "biased": True, "transposed": True, "rank": 3},
}
GEMM_LAYERS = LAYERS | {
    "experts of several tiles": {"tokens": 250, "experts": 2, "k": 2, "hidden": 72, "width": 40, "strays": 1},
    "more than 128 experts": {"tokens": 4, "experts": 140, "k": 2},
    "odd widths": {"tokens": 21, "experts": 3, "k": 2, "hidden": 13, "width": 7},
    "odd and transposed": {"tokens": 21, "experts": 3, "k": 2, "hidden": 67, "width": 69, "transposed": True},
    "rank above a tile's depth": {"tokens": 21, "experts": 2, "k": 2, "biased": True, "rank": 20},
    "one expert of width one": {"tokens": 5, "experts": 1, "k": 1, "hidden": 1, "width": 1},
    "interleaved": {"tokens": 21, "experts": 3, "k": 2, "kind": "interleaved"},
    "all for no expert": {"tokens": 2, "experts": 2, "k": 1, "strays": 10**6, "biased": True},
    "no tokens": {"tokens": 0, "experts": 2, "k": 2},
}
"""Triton's GEMMs also take what `grouped_mm` does not."""


def backend_of(gemms, dtype):
    """Triton's steps around the GEMMs of "torch", or all in "triton"."""
    from sennit.kernels.experts.triton_backend import TritonBackend
    from sennit.kernels.experts.triton_steps import TritonSteps

    return GroupedBackend(TritonSteps) if gemms == "torch" else TritonBackend(tiles_for(H100, dtype, False)[0])


def rounded_case(dtype, **sizes):
    choices, tensors, spec, to_output = make_case(**sizes)
    return choices, [tensor.to(dtype).float() for tensor in tensors], spec, to_output


def check_layer(sizes, dtype, device, knows_routed, gemms):
    """Forward and backward, against plain autograd on the same rounded inputs."""
    choices, *_ = case = rounded_case(dtype, **sizes)
    routed = int((choices < sizes["experts"]).sum()) if knows_routed else None
    got = run_case(partial(fused_experts, routed=routed, backend=backend_of(gemms, dtype)), case, device, dtype)
    # A value that rounding takes across a clamp changes its gradient whole.
    slack = 10 if sizes.get("kind") == "clamped" and dtype != torch.float32 else 1
    assert_equal_tensors(got, run_case(reference_experts, case), slack * TOLERANCE[dtype])
    assert not got["up"][[expert for expert in range(len(got["up"])) if expert not in choices]].any()


def check_main_grads(dtype, device):
    """Triton's GEMMs overwrite the buffers in a step's first pass, add in the next, and wait when deferred."""
    _, tensors, spec, _ = rounded_case(dtype, tokens=9, experts=3, k=1)
    hidden, shares, *weights = (tensor.to(device, dtype).requires_grad_() for tensor in tensors)
    sums = tuple(MainGrad(weight.float()) for weight in weights)
    for main_grad in sums:
        main_grad.buffer.fill_(torch.nan)

    def run(expert):
        choices, settings = torch.full((9, 1), expert, device=device), replace(spec, main_grads=sums)
        output = fused_experts(hidden, choices, shares, Stacks(*weights), settings, None, backend_of("triton", dtype))
        output.sum().backward()
        return [main_grad.buffer.clone() for main_grad in sums]

    once = run(1)
    exact = Stacks(*(tensor.detach().requires_grad_() for tensor in tensors[2:]))
    reference_experts(tensors[0], torch.full((9, 1), 1), tensors[1], exact, spec).sum().backward()
    expected = dict(enumerate(weight.grad for weight in exact[:2]))
    assert_equal_tensors(dict(enumerate(total.cpu() for total in once)), expected, TOLERANCE[dtype])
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


def check_dequantize(quant_format, dtype, device):
    """Every code and, in e8m0, every scale."""
    from sennit.kernels.dequantize.triton_kernels import dequantize

    generator = torch.Generator().manual_seed(0)
    stack = QuantizedStack(
        torch.randint(256, (3, quant_format.nbytes), generator=generator, dtype=torch.uint8), quant_format, dtype
    )
    if quant_format.scale_type != "float8_e8m0fnu":
        scales = quant_format.parts(stack.experts)[1]
        scales.copy_(torch.randn(scales.shape, generator=generator))
    expected = quant_format.reference_dequantize(*quant_format.parts(stack.experts)).to(dtype)
    got = dequantize(replace(stack, experts=stack.experts.to(device))).cpu()
    torch.testing.assert_close(got.mT if quant_format.transposed else got, expected, rtol=0, atol=0, equal_nan=True)


def check_operation(operation, source="triton", device="cpu", tokens=24):
    """The first candidate of a source on the operation's own cases, with fewer tokens and a tighter tolerance."""
    with small_trials(tokens):
        cases = list(operation.cases(torch.device(device)))
    implementation = next(each for each in operation.candidates(H100) if each.source == source).load()
    tolerance = 0 if operation.is_exact else TOLERANCE[operation.dtype]
    for case in cases:
        expected = [each.detach() for each in case.run(operation.reference(), torch.float32)]
        results = [each.detach() for each in case.run(implementation, operation.dtype)]
        assert describe_difference(results, expected, tolerance) is None, case.name
