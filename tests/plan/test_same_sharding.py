"""`sennit plan` cuts the weights without ranks, and gets what the engine has."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import sennit
from families import MOE, tiny_config
from harness import on_ranks
from parity import SCHEDULES
from sennit.core.groups import Groups
from sennit.core.layout import Layout, divisors
from sennit.options import Options
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.plan import Plans
from sennit.plan.anatomy import Anatomy
from sennit.plan.workload import Speeds, Workload


@st.composite
def layouts(draw):
    pp, tp, dp = draw(st.sampled_from([(1, 2, 2), (2, 1, 2), (2, 2, 1), (1, 1, 3), (1, 2, 3), (2, 2, 2)]))
    options = {
        "pp": pp,
        "tp": tp,
        "ep": draw(st.sampled_from(divisors(dp * tp)[::-1])),
        "zero": draw(st.sampled_from([3, 2, 1, 0])),
        "schedule": draw(st.sampled_from(SCHEDULES)),
        "order": draw(st.permutations(["pp", "dp", "tp"])),
    }
    layers = max(2, Options(**options).stages)
    config = tiny_config(
        draw(st.sampled_from(list(MOE))), num_hidden_layers=layers, tie_word_embeddings=draw(st.booleans())
    )
    return config, pp * tp * dp, options


def records(weights):
    return {w.name: (w.region, w.held, w.owned, w.replicas.size, w.replicas.index) for w in weights}


def engines_records(config, options):
    model = sennit.open_model(config)
    weights = sennit.parallelize(model, reference.sgd(model), **options).rank_state.weights
    # The records must also be true of the memory that the rank has.
    assert all(weight.master.shape == weight.region.shape for weight in weights if weight.held)
    return records(weights)


def planned_records(config, layout, rank, options):
    blueprint = Blueprint(sennit.open_model(config), options)
    Plans.of(blueprint, options, None, None, layout.ranks, may_look_up=True).shard(
        blueprint.weights, Groups(layout, rank)
    )
    return records(blueprint.weights)


def assert_same_sharding(drawn):
    config, ranks, keywords = drawn
    options, real = Options(**keywords), on_ranks(engines_records, ranks, config, keywords)
    layout = Layout.of(ranks, options)
    for rank in range(ranks):
        assert planned_records(config, layout, rank, options) == real[rank], rank

    task = Workload(ranks, ranks, 2**30, 8, 8, "cpu", Speeds.usual("cpu", "fp32"))
    anatomy = Anatomy(sennit.open_model(config), task, options, torch.float32)
    for first_rank, pieces in zip(layout.group("pp", 0), anatomy.ranks(options), strict=True):
        held = [record[0] for record in real[first_rank].values() if record[1]]
        parts = [weight.region for piece in pieces for weight in anatomy.parts(piece, layout, options.zero)]
        # Blocks that are alike share one piece, and so its names.
        assert sorted(parts, key=repr) == sorted(held, key=repr)


@pytest.mark.parametrize("examples", [2, pytest.param(12, marks=pytest.mark.slow)])
def test_drawn_layouts(examples):
    settings(max_examples=examples, phases=["generate"])(given(layouts())(assert_same_sharding))()
