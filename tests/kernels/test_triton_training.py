"""Tiny models train through all of the Triton kernels, in the interpreter and on the stand-in GPU."""

from functools import partial
from unittest import mock

import pytest
import torch

import reference
import sennit
from collective_order import replay
from families import deep, ragged_batch, tiny_model
from harness import on_ranks
from parity import record, train_reference
from quantized_cases import adapted
from sennit.optim import LeanAdamW
from sennit.parallel.expert.dispatchers import all_to_all as dispatcher
from stand_in import StandIn
from triton_cases import needs_triton

pytestmark = needs_triton
BATCHES = [ragged_batch(5, 9, seed=1), ragged_batch(1, 6, seed=2)]
IN_EVERY_MODEL = {"matmul", "add_gradient", "_sum", "_forward", "_backward", "_statistics", "_errors"}


def train_in_halves(make_model, options):
    model = make_model()
    with StandIn() as gpu, mock.patch.multiple(dispatcher, HALVES_FROM_IF_FROZEN=1, HALVES_FROM_IF_TRAINED=1):
        steps = record(sennit.parallelize(model, reference.sgd(model), kernels="triton", **options), BATCHES)
    return steps, gpu.launches, gpu.collectives.batches


@pytest.mark.parametrize(
    ("family", "ranks", "options"),
    [
        ("qwen3_moe", 2, {"ep": 2, "recompute_keeps": "attention", "clip": 0.5}),
        ("gpt_oss", 2, {"ep": 2, "tp": 2, "recompute_keeps": "dense"}),
        ("glm4_moe", 4, {"ep": 2, "zero": 3, "recompute": True}),
        ("mixtral", 4, {"ep": 2, "pp": 2, "schedule": "zero-bubble"}),
        ("granitemoe", 4, {"ep": 4, "cp": 2, "zero": 2}),
        ("deepseek_v3", 3, {"ep": 3, "offload": ["optimizer", "activations"], "recompute_keeps": "attention"}),
    ],
    ids=str,
)
@pytest.mark.sweep(6)
def test_a_full_tune_equals_one_process(family, ranks, options):
    model = deep(family, 2 if "pp" in options or family in ("glm4_moe", "deepseek_v3") else 1)
    steps, launches, collectives = zip(*on_ranks(train_in_halves, ranks, model, options, timeout=300), strict=True)
    reference.assert_equal_steps(steps[0], train_reference(model, BATCHES, options))
    assert replay(collectives) and set.union(*launches) >= IN_EVERY_MODEL | {"_plan", "_pack"}
    assert "_rotate" in launches[0] or family == "deepseek_v3"


@pytest.mark.parametrize(("family", "quantize"), [("gpt_oss", "nf4"), ("qwen3_moe", "int8"), ("mixtral", None)])
@pytest.mark.sweep(3)
def test_lora_on_quantized_experts_equals_peft_on_their_values(family, quantize):
    model = partial(tiny_model, family, num_hidden_layers=1)
    steps, launches, _ = train_in_halves(partial(adapted, model), {"quantize": quantize})
    reference.assert_equal_steps(steps, train_reference(partial(adapted, model, quantize), BATCHES, {}))
    assert launches >= IN_EVERY_MODEL


def test_on_an_a100_a_step_of_qlora_waits_only_twice():
    model = adapted(partial(tiny_model, "qwen3_moe", num_hidden_layers=1))
    with StandIn((8, 0)) as gpu:
        engine = sennit.parallelize(model, torch.optim.AdamW(model.parameters()), kernels="triton", quantize="nf4")
        for _ in range(2):
            gpu.reset()
            engine.step(ragged_batch(2, 5))
    assert len(gpu.waits) == 2, gpu.waits


def test_lean_adamw_takes_the_same_steps_in_triton():
    def weights_after(kernels):
        model = torch.nn.Linear(8, 3, bias=False)
        torch.nn.init.constant_(model.weight, 0.3)
        with StandIn() as gpu:
            optimizer = LeanAdamW(model.parameters(), lr=0.01)
            engine = sennit.parallelize(
                model, optimizer, kernels=kernels, loss_fn=lambda output, _: output.square().mean()
            )
            for _ in range(3):
                engine.step({"input": torch.arange(16.0).view(2, 8)})
            assert gpu.launches == ({"_step"} if kernels == "triton" else set())
            return engine.full_parameters()

    reference.assert_equal_tensors(weights_after("triton"), weights_after("torch"), tolerance=0)
