"""Llama-4, whose block runs every expert on every token."""

from functools import partial

import pytest
import torch
import transformers

import sennit
from families import COMMON, ragged_batch, randomise
from parity import assert_parity
from sennit.model.structure import find_experts
from sennit.probe.experts import route_dense_experts


def llama4(k):
    torch.manual_seed(0)
    sizes = {"intermediate_size_mlp": 24, "head_dim": 8, "num_local_experts": 6, "num_experts_per_tok": k}
    return randomise(transformers.Llama4ForCausalLM(transformers.Llama4TextConfig(**COMMON, **sizes)))


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("k", "ranks", "options"),
    [(2, 2, {"ep": 2, "recompute": True}), (1, 4, {"ep": 2, "tp": 2, "pp": 2}), (1, 4, {"ep": 2, "zero": 3})],
    ids=str,
)
def test_it_equals_one_process_under_expert_parallelism(k, ranks, options):
    assert_parity(partial(llama4, k), ranks, **options)


def test_each_real_token_counts_once_for_each_choice():
    model, batch = llama4(2), ragged_batch(3, 9)
    report = sennit.parallelize(model, torch.optim.SGD(model.parameters())).step(batch)
    assert list(map(sum, report.tokens_per_expert)) == [2 * batch["attention_mask"].sum()] * 2


@pytest.mark.slow
def test_verify_checks_it_with_a_balance_term():
    assert sennit.verify(llama4(1), ragged_batch(3, 9), nproc=2, ep=2, balance="layer")


def test_a_block_that_computes_something_else_is_left_alone():
    model = llama4(1)
    for layer in model.model.layers:
        layer.feed_forward.experts.act_fn = torch.nn.Sigmoid()
        layer.feed_forward.router.register_forward_hook(lambda _, __, output: (output[0] + 0.5, output[1]))
    route_dense_experts(model)
    assert not find_experts(model)
