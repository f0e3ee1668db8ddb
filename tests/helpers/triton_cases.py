"""Checks of the Triton kernels that run alike in the interpreter and on a GPU."""

from dataclasses import replace
from unittest import mock

import torch

from kernel_cases import make_case, run_case
from reference import assert_equal_tensors
from sennit.kernels.experts import grouped
from sennit.kernels.experts.activation import GatedSilu
from sennit.kernels.experts.function import fused_experts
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
}


def check_layer(name, dtype, device, knows_routed):
    """Forward and backward of the grouped path, against plain autograd on the same rounded inputs."""
    from sennit.kernels.experts.triton_steps import TritonSteps

    choices, tensors, spec, to_output = make_case(**LAYERS[name])
    case = choices, [tensor.to(dtype).float() for tensor in tensors], replace(spec, kernels="triton"), to_output
    routed = int((choices < LAYERS[name]["experts"]).sum()) if knows_routed else None
    with (
        mock.patch.object(grouped, "supports", return_value=True),
        mock.patch.object(TritonSteps, "combine", autospec=True, side_effect=TritonSteps.combine) as combine,
    ):
        got = run_case(lambda *inputs: fused_experts(*inputs, routed), case, device, dtype)
    assert combine.call_count == 2
    assert_equal_tensors(got, run_case(reference_experts, case), TOLERANCE[dtype])
    assert not got["up"][[expert for expert in range(len(got["up"])) if expert not in choices]].any()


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
