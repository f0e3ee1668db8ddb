"""bf16 and fp16 passes over fp32 master weights.

The tolerances follow from the formats. One rounding errs by up to 2**-8 in bf16 and 2**-11 in fp16, and a gradient of
these two-layer models has passed about 60 of them. If they add up as a random walk, that is 8 times one rounding. A
rounding can also flip a close routing choice, which no tolerance covers, so every token here uses all experts. A
doubled or lost gradient is off by 50% or more.
"""

from functools import partial

import pytest
import torch

import reference
import sennit
from families import if_installed, ragged_batch, tiny_model
from harness import on_ranks
from installed_families import sample_config
from parity import TOLERANCE, train_engine, train_reference
from sennit.engine.update import LossScale
from sennit.probe.shrink import seeded_model, shrink


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize(
    ("family", "ranks", "ep", "zero"),
    [("mixtral", 1, 1, 1), ("gpt_oss", 2, 2, 0), ("qwen2_moe", 3, 3, 1), ("olmoe", 4, 2, 2), ("granitemoe", 4, 2, 3)],
)
@pytest.mark.sweep(6)
def test_low_precision_stays_within_rounding_of_fp32(precision, family, ranks, ep, zero):
    model, batches = partial(tiny_model, family, num_experts_per_tok=8), [ragged_batch(9, 12, seed) for seed in (1, 2)]
    options = {"ep": ep, "zero": zero, "precision": precision, "micro_batch": 2, "clip": 0.5}
    steps = on_ranks(train_engine, ranks, model, batches, options)[0]
    # The floor, for gradients that nearly cancel, is the same share of the largest as a typical tensor is.
    reference.assert_equal_steps(steps, train_reference(model, batches, options), TOLERANCE[precision], floor=0.02)


def tiny_steps(ep):
    model = tiny_model("deepseek_v3")
    bias = model.model.layers[1].mlp.gate.e_score_correction_bias.fill_(7.001).clone()
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    engine = sennit.parallelize(model, torch.optim.SGD(model.parameters(), lr=1e-3), ep=ep, precision="bf16")
    engine.forward_backward(ragged_batch(4, 8))
    expected = {name: before[name] - 1e-3 * gradient for name, gradient in engine.full_gradients().items()}
    engine.update()
    torch.testing.assert_close(engine.full_parameters(), expected, rtol=1e-6, atol=1e-9)
    assert torch.equal(model.model.layers[1].mlp.gate.e_score_correction_bias, bias)


@pytest.mark.parametrize("ranks", [1, 2])
def test_updates_too_small_for_bf16_and_a_routers_bias_keep_their_digits(ranks):
    on_ranks(tiny_steps, ranks, ranks)


def summed_in_pieces(ep, pieces):
    model = tiny_model("mixtral")
    engine = sennit.parallelize(model, reference.sgd(model), ep=ep, precision="bf16", micro_batch=1)
    engine.forward_backward({key: value.repeat(pieces, 1) for key, value in ragged_batch(1, 8).items()})
    return engine.full_gradients()


@pytest.mark.parametrize(("ranks", "ep"), [(1, 1), (2, 1)])
def test_gradients_are_summed_in_fp32(ranks, ep):
    # 32 equal parts, each an exact 32nd. A bf16 sum of them would be off in the third digit.
    reference.assert_equal_tensors(on_ranks(summed_in_pieces, ranks, ep, 32)[0], summed_in_pieces(1, 1), 1e-5)


def test_the_loss_scale_halves_on_overflow_and_doubles_after_good_steps():
    scale, values = LossScale(8.0, growth_interval=2), []
    for overflowed in (False, True, False, False, False):
        scale.adapt(overflowed)
        values.append(scale.value)
    assert values == [8, 4, 4, 8, 8]


def bf16_loss(config, batch, options):
    model = seeded_model(config)
    return sennit.parallelize(model, reference.sgd(model), precision="bf16", **options).step(batch).loss


@pytest.mark.parametrize("family", if_installed("minimax", "inkling2_text"))
@pytest.mark.sweep(2)
def test_families_that_need_rounded_buffers_or_an_fp32_router(family):
    config, batch = shrink(sample_config(family), ep=2, tp=2, layers=2), ragged_batch(2, 9)
    expected, _ = reference.backward(seeded_model(config), batch)
    assert on_ranks(bf16_loss, 4, config, batch, {"pp": 2, "zero": 3})[0] == pytest.approx(expected, rel=0.02)
