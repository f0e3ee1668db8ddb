"""The Triton kernels, their trials, and compile=True, on a GPU."""

from functools import partial
from importlib.util import find_spec

import pytest
import torch
from gpu_ranks import needs_hardware

import reference
import sennit
from families import ragged_batch, tiny_model
from parity import TOLERANCE, train_engine, train_reference
from quantized_cases import adapted
from sennit.optim import LeanAdamW
from triton_cases import GEMM_LAYERS, LAYERS, check_layer, check_main_grads

pytestmark = [
    pytest.mark.gpu,
    needs_hardware,
    pytest.mark.skipif(not find_spec("triton"), reason="not installed: triton"),
]


@pytest.mark.parametrize("name", LAYERS)
def test_the_steps_around_grouped_mm_equal_the_reference(name):
    check_layer(LAYERS[name], torch.bfloat16, "cuda", False, "torch")


@pytest.mark.parametrize("name", GEMM_LAYERS)
def test_the_grouped_gemms_equal_the_reference(name):
    check_layer(GEMM_LAYERS[name], torch.bfloat16, "cuda", True, "triton")


def test_the_gemms_sum_into_the_main_gradient():
    check_main_grads(torch.bfloat16, "cuda")


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_no_candidate_fails_its_trial(quantize, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    make_model = partial(tiny_model, "qwen3_moe", hidden_size=256, moe_intermediate_size=128)
    model = adapted(make_model) if quantize else make_model()
    optimizer = LeanAdamW(model.parameters())
    selection = sennit.parallelize(model, optimizer, precision="bf16", quantize=quantize)._selection
    verdicts = {
        (str(operation), each.name): selection.verdict(operation, each)
        for operation, candidates in selection.candidates.items()
        for each in candidates
    }
    assert not {job: each for job, each in verdicts.items() if each.outcome in ("wrong", "failed")}
    assert all(selection.verdict(*chosen).outcome == "right" for chosen in selection.chosen.items())


@pytest.mark.parametrize("option", [{"kernels": "triton"}, {"compile": True}], ids=str)
def test_training_stays_within_rounding(option):
    model, batches = (
        partial(tiny_model, "mixtral", num_experts_per_tok=8),
        [ragged_batch(9, 12, seed) for seed in (1, 2)],
    )
    steps = train_engine(model, batches, {"precision": "bf16"} | option)
    reference.assert_equal_steps(steps, train_reference(model, batches, {}), TOLERANCE["bf16"], floor=0.02)
