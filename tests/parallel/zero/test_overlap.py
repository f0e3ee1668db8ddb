"""On the CPU, ZeRO exchanges only an embedding's needed rows, and reduces the head while backward goes on."""

from functools import partial
from unittest import mock

import pytest
import torch.distributed as dist

import reference
import sennit
from families import ragged_batch, tiny_model
from harness import on_ranks
from parity import assert_parity
from sennit.parallel.zero.cpu import gloo


def events_in_backward(zero):
    model, events = tiny_model("llama"), []
    engine = sennit.parallelize(model, reference.sgd(model), zero=zero)
    for layer in model.model.layers:
        layer.mlp.register_full_backward_hook(lambda *_: events.append("layer"))
    with mock.patch.object(
        gloo.PendingSums,
        "add",
        autospec=True,
        side_effect=lambda self, each, add=gloo.PendingSums.add: events.append(2 * each.own.numel()) or add(self, each),
    ):
        engine.step(ragged_batch(2, 5))
    return events


@pytest.mark.parametrize("zero", [1, 2])
def test_the_head_is_reduced_first_and_the_embedding_never_whole(zero):
    head, block, norm = 62 * 32, 2 * 32 * 48 + 3 * 32 * 24 + 2 * 32, 32
    assert on_ranks(events_in_backward, 2, zero) == [[head, "layer", block, "layer", block, norm]] * 2


@pytest.mark.parametrize(("ranks", "zero"), [(3, 1), (2, 3)])
def test_looked_up_rows_equal_one_process_also_for_the_padding_id(ranks, zero):
    batches = [ragged_batch(7, 9), ragged_batch(1, 5)]
    batches[0]["input_ids"][:, 1] = 50
    steps = assert_parity(partial(tiny_model, "llama", pad_token_id=50), ranks, batches, zero=zero, micro_batch=1)
    assert not steps[0].gradients["model.embed_tokens.weight"][50].any()


def rows_seen_by_a_loss_fn():
    model, seen = tiny_model("llama"), []

    def loss_fn(output, _):
        seen.extend(len(table.weight) for table in (model.model.embed_tokens, model.lm_head))
        return output.logits.sum()

    sennit.parallelize(model, reference.sgd(model), loss_fn=loss_fn).step(ragged_batch(dist.get_world_size(), 5))
    return set(seen)


def test_a_loss_fn_still_sees_whole_tables():
    assert on_ranks(rows_seen_by_a_loss_fn, 2) == [{61}] * 2
