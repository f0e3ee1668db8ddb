"""The promise, for every pair of options and families. Many cases share one start of four ranks, to be quick."""

import itertools
from contextlib import nullcontext

import pytest

import reference
import sennit
from collective_order import replay
from cover import pairs_in, pairwise
from families import BALANCED, DENSE, MOE, WITH_BALANCE_LOSS, awkward_batches, tiny_model
from harness import on_ranks
from parity import SCHEDULES, record, train_reference
from sennit.options import OFFLOADS
from stand_in import StandIn

RANKS, SHARES = 4, 3
FACTORS = {
    "family": [*MOE, *DENSE],
    "is_tied": [False, True],
    "is_half_frozen": [False, True],
    "has_balance_term": [False, True],
    "on_stand_in": [False, True],
    "ep": [1, 2, 4],
    "tp": [1, 2],
    "cp": [1, 2],
    "schedule": [None, None, *SCHEDULES],
    "zero": [0, 1, 2, 3],
    "recompute_keeps": [None, "input", "attention", "dense"],
    "offload": [(), ("optimizer",), ("weights",), OFFLOADS],
    "micro_batch": [None, 2],
    "rebalance_every": [None, 1],
}


def is_valid(case):
    stage_ranks = RANKS // (2 if case["schedule"] else 1)
    needs_experts = case["ep"] > 1 or case["recompute_keeps"] == "dense"
    return not (
        stage_ranks % (case["tp"] * case["cp"])
        or stage_ranks % case["ep"]
        or (needs_experts and case["family"] in DENSE)
        or (case["has_balance_term"] and case["family"] not in WITH_BALANCE_LOSS)
        or (case["rebalance_every"] and case["ep"] == 1)
        or (case["recompute_keeps"] == "dense" and "weights" in case["offload"])
    )


CASES = pairwise(FACTORS, is_valid, draws=12000)


def model_of(case):
    layers = 4 if case["schedule"] == "interleaved" else 2
    balance = BALANCED if case["has_balance_term"] else {}
    model = tiny_model(case["family"], num_hidden_layers=layers, tie_word_embeddings=case["is_tied"], **balance)
    for name, parameter in model.named_parameters():
        if case["is_half_frozen"] and any(part in name for part in ("1.mlp.experts", "0.self_attn")):
            parameter.requires_grad_(False)
    return model


def options_of(case):
    options = {name: case[name] for name in ("ep", "tp", "cp", "zero", "offload", "micro_batch", "rebalance_every")}
    if case["schedule"]:
        options |= {"pp": 2, "schedule": case["schedule"]}
    if case["recompute_keeps"]:
        options |= {"recompute": True, "recompute_keeps": case["recompute_keeps"]}
    return options | {"clip": 0.5}


def train_each(cases, on_stand_in):
    results = []
    with StandIn() if on_stand_in else nullcontext() as gpu:
        for case in cases:
            model = model_of(case)
            try:
                engine = sennit.parallelize(model, reference.sgd(model), **options_of(case))
                results.append(record(engine, awkward_batches()[:2]))
            except Exception as error:
                error.add_note(f"In the case {case}")
                raise
    return results, gpu and gpu.collectives.batches


@pytest.mark.parametrize("share", range(SHARES))
@pytest.mark.parametrize("on_stand_in", [False, True])
def test_every_pair_of_options_equals_one_process(on_stand_in, share):
    cases = [case for case in CASES if case["on_stand_in"] == on_stand_in][share::SHARES]
    by_rank, collectives = zip(*on_ranks(train_each, RANKS, cases, on_stand_in, timeout=600), strict=True)
    assert not on_stand_in or replay(collectives) > 0
    for case, first, *others in zip(cases, *by_rank, strict=True):
        print(case)  # pytest shows it if what follows fails.
        expected = train_reference(lambda case=case: model_of(case), awkward_batches()[:2], options_of(case))
        reference.assert_equal_steps(first, expected)
        for steps in others:
            reference.assert_equal_steps(steps, first, tolerance=0)


def test_the_cases_lack_only_pairs_that_no_valid_case_has():
    covered = set().union(*map(pairs_in, CASES))
    values = [(name, value) for name, its_values in FACTORS.items() for value in its_values]
    for first, second in itertools.combinations(values, 2):
        if first[0] != second[0] and (first, second) not in covered:
            assert not any(is_valid(case | dict([first, second])) for case in CASES), (first, second)
