"""Muon gives one process's weights in every layout, and on matrices those of torch.optim.Muon."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import sennit
from checkpoint_cases import start
from collective_order import replay
from drawn_layouts import layouts
from families import awkward_batches, deep, tiny_model
from harness import on_ranks
from parity import record
from sennit.optim import Muon
from sennit.optim.muon import hidden_matrices
from stand_in import StandIn

SETTINGS = {"lr": 0.02, "weight_decay": 0.1}


def noise(shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def from_noise(optimizers, parameters):
    for step in range(3):
        for parameter in parameters:
            parameter.grad = noise(parameter.shape, step)
        for optimizer in optimizers:
            optimizer.step()


@given(st.integers(1, 40), st.integers(1, 40), st.booleans(), st.sampled_from([None, "match_rms_adamw"]))
def test_each_matrix_of_a_stack_moves_as_under_torchs_muon(rows, columns, nesterov, adjust_lr_fn):
    options = SETTINGS | {"nesterov": nesterov, "adjust_lr_fn": adjust_lr_fn}
    stack, alone = torch.nn.Parameter(noise((3, rows, columns), 9)), torch.nn.Parameter(noise((3, rows, columns), 9)[1])
    theirs = [torch.nn.Parameter(matrix.detach().clone()) for matrix in stack]
    optimizers = Muon([stack, alone], **options), torch.optim.Muon(theirs, **options)
    for step in range(3):
        stack.grad = noise(stack.shape, step)
        for parameter, gradient in zip([*theirs, alone], [*stack.grad, stack.grad[1]], strict=True):
            parameter.grad = gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert stack.equal(torch.stack(theirs)) and alone.equal(theirs[1])


def test_adamw_takes_the_embeddings_the_head_the_norms_and_the_biases():
    ours, theirs = tiny_model("gpt_oss"), tiny_model("gpt_oss")
    rest = {name: each for name, each in theirs.named_parameters() if each not in hidden_matrices(theirs)}
    assert {name for name in rest if "norm" not in name and "bias" not in name and "sinks" not in name} == {
        "model.embed_tokens.weight",
        "lm_head.weight",
    }
    optimizers = Muon(ours, **SETTINGS), torch.optim.AdamW(rest.values(), **SETTINGS)
    from_noise(optimizers, [*ours.parameters(), *rest.values()])
    assert "model.layers.0.mlp.experts.down_proj_bias" in rest
    assert all(ours.get_parameter(name).equal(expected) for name, expected in rest.items())


def in_fp32(model):
    # bf16 would magnify the last digit of a gradient, and so would AdamW's usual epsilon where one is nearly zero.
    return Muon(model, **SETTINGS, eps=1e-3, precision="fp32")


def trained(make_model, options):
    model = make_model()
    return record(sennit.parallelize(model, in_fp32(model), **options), awkward_batches())


def assert_equal(drawn):
    make_model, ranks, options = drawn
    model, steps = make_model(), on_ranks(trained, ranks, make_model, options)[-1]
    expected = reference.train(model, in_fp32(model), awkward_batches(), micro_batch=options.get("micro_batch"))
    reference.assert_equal_steps(steps, expected)


@pytest.mark.parametrize("examples", [2, pytest.param(12, marks=pytest.mark.slow)])
def test_drawn_layouts(examples):
    settings(max_examples=examples, phases=["generate"])(given(layouts())(assert_equal))()


def from_the_same_gradients(options, folder):
    """Each step is taken by a new engine, from the checkpoint of the one before."""
    for step in range(3):
        engine = start(partial(tiny_model, "gpt_oss"), partial(Muon, **SETTINGS), **options)
        if step:
            engine.load(folder)
        engine.forward_backward(awkward_batches()[step])
        engine._step.parallel.storage.finish_sums()
        for store in engine._step.parallel.storage.trainable:
            store.weight.region.take(noise(store.weight.shape, step), store.gradient())
        engine.update()
        engine.save(folder)
    return engine.full_parameters()


@pytest.mark.parametrize(
    ("ranks", "options"),
    [
        (4, {"ep": 2, "tp": 2, "precision": "bf16", "rebalance_every": 1}),
        (3, {"ep": 3, "zero": 3, "precision": "bf16", "rebalance_every": 1}),
        (4, {"pp": 2, "zero": 2}),
        (2, {"cp": 2, "zero": 0}),
        (2, {"ep": 2, "precision": "bf16", "offload": ["optimizer", "weights"]}),
    ],
)
@pytest.mark.sweep(5)
def test_the_same_gradients_give_the_same_bits_in_every_layout_and_through_checkpoints(ranks, options, tmp_path):
    model = tiny_model("gpt_oss")
    from_noise([Muon(model, **SETTINGS)], list(model.parameters()))
    found = on_ranks(from_the_same_gradients, ranks, options, tmp_path)[0]
    reference.assert_equal_tensors(found, dict(model.named_parameters()), tolerance=0)


def on_stand_in(options):
    with StandIn() as gpu:
        return trained(deep("mixtral", 2), options), gpu.collectives.batches


@pytest.mark.parametrize("options", [{"ep": 2, "rebalance_every": 1}, {"tp": 2, "offload": ["optimizer"]}])
@pytest.mark.sweep(2)
def test_on_the_cuda_path(options):
    results, collectives = zip(*on_ranks(on_stand_in, 2, options), strict=True)
    model = deep("mixtral", 2)()
    assert replay(collectives) > 0
    reference.assert_equal_steps(results[0], reference.train(model, in_fp32(model), awkward_batches()))
