"""Experts that move between ranks change no gradient, weight, moment, checkpoint or export."""

import random
from functools import partial

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import reference
import sennit
from checkpoint_cases import adam, start, whole_state
from families import force_routing, ragged_batch, tiny_model
from harness import on_ranks
from own_models import OwnModel
from parity import record
from sennit.files.export import export_checkpoint
from sennit.parallel.expert.placement import Placement

BATCHES = [ragged_batch(4, 6 + seed, seed) for seed in range(5)]
MIXTRAL = partial(tiny_model, "mixtral")
FIVE = partial(MIXTRAL, num_local_experts=5)


def skewed(make_model, frozen=None):
    """All tokens go to the first rank's experts, so some must move."""
    model = force_routing(make_model(), [0, 1])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen is None or frozen not in name)
    return model


def placements(engine):
    return [layer.placement.held for layer in engine._step.rebalancer._layers]


def has_moved(engine):
    return any(held != Placement.even(sum(map(len, held)), len(held)).held for held in placements(engine))


@st.composite
def loaded_placements(draw):
    load = draw(st.lists(st.integers(0, 5) | st.integers(0, 10**12), min_size=1, max_size=40))
    order = draw(st.permutations(range(len(load))))
    even = Placement.even(len(load), draw(st.integers(1, 9)))
    return Placement([[order[place] for place in held] for held in even.held]), load


@given(loaded_placements())
def test_evened_only_swaps_and_only_for_a_gain(case):
    old, load = case
    new = old.evened(load)
    assert new.held == Placement(old.held).evened(load).held
    assert sorted(expert for held in new.held for expert in held) == list(range(len(load)))
    assert list(map(len, new.held)) == list(map(len, old.held))
    assert all(before == after or before[0] != after[0] for before, after in zip(old.homes, new.homes, strict=True))
    assert new is old or max(new.by_rank(load)) <= 0.95 * max(old.by_rank(load)) > 0
    assert new.evened(load) is new


def test_evened_finds_the_gain_that_there_is():
    assert Placement.even(4, 2).evened([9, 7, 1, 3]).by_rank([9, 7, 1, 3]) == (10, 10)
    nearly_even = Placement.even(4, 2)
    assert nearly_even.evened([52, 52, 48, 48]) is nearly_even
    generator = random.Random(0)
    load = [generator.randrange(1000) for _ in range(512)]
    assert max(Placement.even(512, 64).evened(load).by_rank(load)) <= 1.02 * sum(load) / 64


def train_moving(make_model, options):
    engine = start(make_model, reference.sgd, rebalance_every=1, clip=1.0, **options)
    steps = record(engine, BATCHES[:3])
    assert has_moved(engine)
    return steps


def assert_equal_to_one_process(make_model, ranks, options):
    first, *others = on_ranks(train_moving, ranks, make_model, options)
    model = make_model()
    reference.assert_equal_steps(first, reference.train(model, reference.sgd(model), BATCHES[:3], clip=1.0))
    for steps in others:
        reference.assert_equal_steps(steps, first, tolerance=0)


@pytest.mark.parametrize(
    ("make_model", "ranks", "options"),
    [
        (MIXTRAL, 4, {"ep": 2, "zero": 0}),
        (partial(tiny_model, "gpt_oss"), 4, {"ep": 2, "zero": 1}),
        # Three replicas cut two experts, so one has an empty shard.
        (FIVE, 6, {"ep": 2, "zero": 2}),
        (partial(skewed, FIVE, "experts.down_proj"), 4, {"ep": 2, "zero": 3}),
    ],
)
@pytest.mark.sweep(4)
def test_equal_to_one_process(make_model, ranks, options):
    assert_equal_to_one_process(make_model, ranks, options)


def step_with_and_without(options):
    still, moving = (start(partial(skewed, FIVE), ep=2, rebalance_every=every, **options) for every in (None, 2))
    for batch in BATCHES[:2]:
        tokens = int(batch["attention_mask"].sum())
        assert not has_moved(moving)
        assert moving.step(batch).tokens_per_rank == still.step(batch).tokens_per_rank == ((2 * tokens, 0),) * 2
    torch.testing.assert_close(whole_state(moving), whole_state(still), rtol=0, atol=0)
    # Each token has one expert on each rank now, so its sum is rounded once more.
    torch.testing.assert_close(moving.predict(batch), still.predict(batch), rtol=0, atol=0.05)
    moving.forward_backward(batch)
    assert moving.step(batch).tokens_per_rank == ((2 * tokens, 2 * tokens),) * 2


def test_a_move_keeps_every_bit_and_evens_the_reported_load():
    on_ranks(step_with_and_without, 2, {"precision": "bf16"})


def train_by_hand():
    engine = start(MIXTRAL, ep=2, rebalance_every=1)
    for batch in BATCHES[:3]:
        engine.backward(engine(**batch).loss)
        engine.update()
    assert has_moved(engine)
    return whole_state(engine)


def test_adam_moments_in_a_hand_written_loop():
    state, model = on_ranks(train_by_hand, 4)[0], MIXTRAL()
    optimizer = adam(model)
    reference.train(model, optimizer, BATCHES[:3])
    for key in ("exp_avg", "exp_avg_sq"):
        expected = {name: optimizer.state[weight][key] for name, weight in model.named_parameters()}
        reference.assert_equal_tensors({name: state[f"{name} {key}"] for name in expected}, expected)


def save_and_resume(folder, options, *other_layouts):
    unbroken = start(MIXTRAL, rebalance_every=2, **options)
    for batch in BATCHES[:3]:
        unbroken.step(batch)
    assert has_moved(unbroken)
    unbroken.save(folder / "saved")
    unbroken.export(folder / "direct")
    saved, resumed = whole_state(unbroken), start(MIXTRAL, scrambled=True, rebalance_every=2, **options)
    resumed.load(folder / "saved")
    assert resumed._step.rebalancer.state() == unbroken._step.rebalancer.state()
    for batch in BATCHES[3:]:
        assert resumed.step(batch) == unbroken.step(batch)
    torch.testing.assert_close(whole_state(resumed), whole_state(unbroken), rtol=0, atol=0)

    for other in other_layouts:
        engine = start(partial(skewed, MIXTRAL), scrambled=True, **other)
        engine.step(BATCHES[0])
        before = whole_state(engine)
        engine.load(folder / "saved", optimizer=False)
        moments = {name: moment for name, moment in before.items() if "exp_avg" in name}
        torch.testing.assert_close(whole_state(engine), saved | moments, rtol=0, atol=0)
        engine.load(folder / "saved")
        torch.testing.assert_close(whole_state(engine), saved, rtol=0, atol=0)
    return saved


def test_checkpoints_and_exports_do_not_depend_on_the_placement(tmp_path):
    saved = on_ranks(save_and_resume, 4, tmp_path, {"ep": 2}, {"ep": 4, "rebalance_every": 1})[0]
    export_checkpoint(tmp_path / "saved", tmp_path / "later")
    for export in ("direct", "later"):
        weights = dict(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / export).named_parameters())
        torch.testing.assert_close(weights, {name: saved[name] for name in weights}, rtol=0, atol=0)


def refuse_a_list():
    with pytest.raises(sennit.ModelError, match=r"rebalance_every.*blocks\.1\.moe\.experts is a list"):
        start(OwnModel, ep=2, rebalance_every=1)


def test_what_cannot_move(caplog):
    on_ranks(refuse_a_list, 2)
    with pytest.raises(sennit.OptionError, match="rebalance_every=0 must be a whole number"):
        start(MIXTRAL, rebalance_every=0)
    report = start(OwnModel, rebalance_every=1).step(BATCHES[0])
    assert report.tokens_per_rank == tuple((sum(layer),) for layer in report.tokens_per_expert)
    assert "rebalance_every has no effect" in caplog.text
