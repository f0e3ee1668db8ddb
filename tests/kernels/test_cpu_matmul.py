"""The tuned products. They are forced on here, so that small weights and any processor reach them."""

import copy
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import parity
import reference
from families import ragged_batch, tiny_model
from harness import on_ranks
from kernel_cases import make_case, run_case
from sennit.kernels.cpu import matmul as products
from sennit.kernels.experts.function import fused_experts
from sennit.kernels.experts.reference import reference_experts
from sennit.model.speed.cpu import tune_linear_layers

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this PyTorch has no oneDNN")


def force(patch):
    for name, value in {"HAS_ONEDNN": True, "LEAST_WEIGHT": 1, "ROW_STEP": 4}.items():
        patch.setattr(products, name, value)


@given(st.integers(0, 90), st.booleans(), st.booleans())
def test_experts_with_filled_rows_equal_plain_autograd(tokens, transposed, biased):
    case = make_case(tokens, 3, 2, transposed=transposed, biased=biased)
    with pytest.MonkeyPatch.context() as patch:
        force(patch)
        reference.assert_equal_tensors(run_case(fused_experts, case), run_case(reference_experts, case), 1e-5)


@pytest.mark.parametrize("shape", [(3, 7, 12), (20, 12), (12,), (0, 5, 12)])
def test_linear_layers_allow_changes_in_place_copies_and_second_derivatives(monkeypatch, shape):
    force(monkeypatch)
    stock = nn.Sequential(nn.Linear(12, 9, bias=False), nn.SiLU(inplace=True), nn.Linear(9, 5))
    tuned = copy.deepcopy(stock)
    tune_linear_layers(tuned)
    inputs, results = torch.randn(shape, requires_grad=True), []
    for model in (stock, copy.deepcopy(tuned)):
        output = model(inputs)
        (slope,) = torch.autograd.grad(output.sum(), inputs, create_graph=True)
        results.append([output, *torch.autograd.grad(output.square().sum() + slope.sum(), [*model.parameters()])])
    torch.testing.assert_close(results[1], results[0])


def train_forced(*arguments):
    force(pytest.MonkeyPatch())
    with torch.profiler.profile() as profile:
        steps = parity.train_engine(*arguments)
    return steps, sum("_linear_pointwise" in event.name() for event in profile.profiler.kineto_results.events())


@pytest.mark.parametrize("options", [{"ep": 2, "zero": 3, "recompute": True}, {"tp": 2}, {"pp": 2}], ids=str)
@pytest.mark.sweep(3)
def test_training_equals_one_process(options):
    job = partial(tiny_model, "qwen2_moe"), [ragged_batch(6, 24), ragged_batch(3, 17)], options
    steps, calls = on_ranks(train_forced, 2, *job)[0]
    reference.assert_equal_steps(steps, parity.train_reference(*job))
    assert calls > 0


@pytest.mark.parametrize("shape", [(300, 200), (700, 90), (90, 700)], ids=str)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_type_that_the_processor_lacks_is_rounded_once(monkeypatch, dtype, shape):
    monkeypatch.setattr(products, "cpu_multiplies", lambda kind: kind == torch.float32)
    monkeypatch.setattr(products, "WIDENED_ELEMENTS", 2**16 if shape[0] == 300 else 1)
    left, right = torch.randn(20, shape[0]).to(dtype), torch.randn(shape).to(dtype)
    exact = left.double() @ right.double()
    torch.testing.assert_close(products.matmul(left, right).double(), exact, rtol=torch.finfo(dtype).eps, atol=1e-4)
