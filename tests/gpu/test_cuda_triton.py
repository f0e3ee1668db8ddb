"""The Triton kernels and compile=True, on a GPU."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
from gpu_ranks import needs_hardware

import reference
from families import ragged_batch, tiny_model
from parity import TOLERANCE, train_engine, train_reference
from triton_cases import LAYERS, PRODUCT_LAYERS, check_layer, check_main_grads, check_steps

pytestmark = [
    pytest.mark.gpu,
    needs_hardware,
    pytest.mark.skipif(not find_spec("triton"), reason="not installed: triton"),
]


@pytest.mark.parametrize("knows_routed", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_the_layer_equals_the_reference(name, knows_routed):
    check_layer(name, torch.bfloat16, "cuda", knows_routed)


@pytest.mark.parametrize("knows_routed", [False, True])
@pytest.mark.parametrize("name", PRODUCT_LAYERS)
def test_tritons_products_equal_the_reference(name, knows_routed):
    check_layer(name, torch.bfloat16, "cuda", knows_routed, "triton")


def test_tritons_products_sum_into_the_main_gradient():
    check_main_grads(torch.bfloat16, "cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("rows", "width", "k"), [(1, 1, 1), (37, 100, 3), (4099, 768, 8)])
def test_each_kernel_equals_its_pytorch_step(rows, width, k, dtype):
    check_steps(rows, width, k, dtype, "cuda")


@pytest.mark.parametrize("option", [{"kernels": "triton"}, {"compile": True}], ids=str)
def test_training_stays_within_rounding(option):
    model, batches = (
        partial(tiny_model, "mixtral", num_experts_per_tok=8),
        [ragged_batch(9, 12, seed) for seed in (1, 2)],
    )
    steps = train_engine(model, batches, {"precision": "bf16"} | option)
    reference.assert_equal_steps(steps, train_reference(model, batches, {}), TOLERANCE["bf16"], floor=0.02)
