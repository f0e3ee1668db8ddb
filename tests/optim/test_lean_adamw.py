"""LeanAdamW follows AdamW, loses no digit of a weight, and rounds alike in every layout."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
import sennit
from checkpoint_cases import start, whole_state
from families import awkward_batches, ragged_batch, tiny_model
from harness import on_ranks
from sennit.core.region import Region
from sennit.kernels.cpu import native
from sennit.kernels.lean_adamw.step import SplitMaster
from sennit.optim import LeanAdamW
from stand_in import StandIn


def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def after_steps(kind, dtype=torch.float32, steps=20, **settings):
    parameter = torch.nn.Parameter(noise((3, 7, 45), 0).bfloat16().to(dtype))
    optimizer = kind([parameter], **settings)
    for step in range(steps):
        parameter.grad = (noise(parameter.shape, step) * 0.01 + 0.003).bfloat16().to(dtype)
        optimizer.step()
    return parameter.detach(), optimizer


def test_it_follows_adamw_also_where_a_moment_changes_by_less_than_its_last_digit():
    (ours, lean), (theirs, plain) = (after_steps(kind, steps=1500) for kind in (LeanAdamW, torch.optim.AdamW))
    assert (ours - theirs).norm() < 0.03 * (theirs - noise(ours.shape, 0)).norm()
    (found,), (expected,) = ([each["exp_avg_sq"].float().mean() for each in it.state.values()] for it in (lean, plain))
    assert float(found) == pytest.approx(float(expected), rel=0.01)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fused_step_gives_the_references_bits(dtype):
    fused, _ = after_steps(LeanAdamW, dtype)
    with mock.patch.object(native, "library", return_value=None):
        assert after_steps(LeanAdamW, dtype)[0].equal(fused)


def test_a_bf16_parameter_loses_no_digit_and_its_state_loads():
    (upper, optimizer), (whole, _) = (after_steps(LeanAdamW, each, lr=1e-6) for each in (torch.bfloat16, torch.float32))
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    (state,) = optimizer.state.values()
    assert SplitMaster(upper, state["remainder"])[()].equal(whole) and not upper.float().equal(whole)


@given(st.lists(st.floats(width=32, allow_nan=False), min_size=1))
def test_every_float_is_split_and_joined_exactly(numbers):
    values = torch.tensor(numbers)
    split = SplitMaster(torch.empty_like(values, dtype=torch.bfloat16), torch.empty_like(values, dtype=torch.int16))
    split[()] = values
    assert split[()].view(torch.int32).equal(values.view(torch.int32))


@given(st.lists(st.integers(1, 4), max_size=3), st.data())
def test_a_region_knows_its_elements_places(shape, data):
    region, whole = Region.whole(shape), torch.arange(torch.Size(shape).numel()).view(shape)
    for dim, length in enumerate(shape):
        region = region.keep(dim, *(range(at, at + 1) for at in data.draw(st.permutations(range(length)))[:2]))
    region.take(whole, expected := torch.empty(region.shape, dtype=torch.int64))
    starts, columns = region.places(shape, whole.device)
    assert (starts[:, None] + columns).flatten().equal(expected.flatten())


def lean(model):
    return LeanAdamW(model.parameters(), lr=1e-2)


def from_the_same_gradients(options):
    engine = start(partial(tiny_model, "gpt_oss"), lean, **options)
    for step, batch in enumerate(awkward_batches()):
        engine.forward_backward(batch)
        engine._step.parallel.storage.finish_sums()
        for store in engine._step.parallel.storage.trainable:
            store.weight.region.take(noise(store.weight.shape, step), store.gradient())
        engine.update()
    return engine.full_parameters()


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (4, {"ep": 2, "tp": 2, "precision": "bf16", "rebalance_every": 1}),
        (1, {"precision": "bf16"}),
        (3, {"ep": 3, "zero": 3, "precision": "bf16", "rebalance_every": 1}),
        (4, {"pp": 2, "zero": 2}),
        (2, {"ep": 2, "precision": "bf16", "offload": ["optimizer", "weights"]}),
    ],
)
@pytest.mark.sweep(4)
def test_the_same_gradients_give_the_same_weights_in_every_layout(ranks, options):
    model = tiny_model("gpt_oss")
    optimizer = lean(model)
    for step in range(3):
        for parameter in model.parameters():
            parameter.grad = noise(parameter.shape, step)
        optimizer.step()
    found = on_ranks(from_the_same_gradients, ranks, options)[0]
    reference.assert_equal_tensors(found, dict(model.named_parameters()), tolerance=0)


def test_a_parameter_takes_12_bytes_on_the_device_and_adamws_18():
    def bytes_for_each(make_optimizer):
        model = tiny_model("mixtral")
        count = sum(each.numel() for each in model.parameters())
        with StandIn() as gpu:
            engine = sennit.parallelize(model, make_optimizer(model.parameters()), precision="bf16")
            engine.step(ragged_batch(2, 5))
            engine.forward_backward(ragged_batch(2, 5))
            return round(gpu.bytes / count, 1)

    assert (bytes_for_each(LeanAdamW), bytes_for_each(torch.optim.AdamW)) == (12, 18)


def resumed_and_unbroken(folder):
    model, batches = partial(tiny_model, "mixtral"), awkward_batches()
    unbroken, resumed = (start(model, lean, scrambled, ep=2, precision="bf16") for scrambled in (False, True))
    unbroken.step(batches[0])
    unbroken.save(folder)
    elsewhere = start(model, lean, True, tp=2)
    elsewhere.load(folder)
    reference.assert_equal_tensors(whole_state(elsewhere), whole_state(unbroken), tolerance=0)
    elsewhere.save(folder)
    resumed.load(folder)
    assert [resumed.step(batch) for batch in batches] == [unbroken.step(batch) for batch in batches]
    return whole_state(resumed), whole_state(unbroken)


def test_a_checkpoint_goes_through_another_layout_and_precision_and_back_bit_for_bit(tmp_path):
    reference.assert_equal_tensors(*on_ranks(resumed_and_unbroken, 2, tmp_path)[0], tolerance=0)
