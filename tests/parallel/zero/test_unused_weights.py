"""Trainable weights that get no gradient: on any rank, on some ranks, or in some micro-batches."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import reference
import sennit
from families import VOCABULARY, ragged_batch
from harness import on_ranks
from installed_families import sample_config
from parity import record
from sennit.probe.shrink import seeded_model, shrink

RARE, SKIP = 0, 1
"""A token that brings a layer of each block into use, and one that leaves the second block out."""
BF16 = 8 * 2**-8  # as derived in test_precision.py


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.rarely, self.never = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, hidden, is_rare):
        if is_rare.any():
            hidden = hidden + is_rare[..., None] * self.rarely(hidden)
        return hidden + self.always(hidden).tanh()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
        self.blocks = nn.ModuleList([Block(), Block(), Block(), Block()])

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        for place in (0, 2) if (input_ids == SKIP).any() else (0, 1, 2):
            hidden = self.blocks[place](hidden, input_ids == RARE)
        return F.cross_entropy(self.head(hidden).flatten(0, 1).float(), labels.flatten())


def batches():
    """Two ranks take two rows each, one at a time. Both leave the second block out in the same micro-batches."""
    made = []
    for seed, (rare, skip) in enumerate([([0], [0, 2]), ([3], [1, 3]), ([], [0, 1, 2, 3]), ([1, 2], [])]):
        ids = ragged_batch(4, 6, seed)["input_ids"]
        ids[rare, 0], ids[skip, 1] = RARE, SKIP
        made.append({"input_ids": ids, "labels": ids.roll(1, 1)})
    return made


def row_by_row(model, batch):
    rows = zip(batch["input_ids"].split(1), batch["labels"].split(1), strict=True)
    loss = torch.stack([model(*row) for row in rows]).mean()
    loss.backward()
    return loss.item(), 0


def under_every_stage(precision):
    models = [Model() for _ in range(4)]
    return [
        record(
            sennit.parallelize(model, reference.sgd(model), zero=zero, precision=precision, micro_batch=1), batches()
        )
        for zero, model in enumerate(models)
    ]


@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", {"tolerance": BF16, "floor": 0.02}), ("fp32", {})])
@pytest.mark.sweep(2)
def test_unused_weights_and_blocks_get_no_gradient_and_no_step(precision, tolerance):
    model = Model()
    expected = reference.train(model, reference.sgd(model), batches(), run=row_by_row)
    for steps in on_ranks(under_every_stage, 2, precision)[0]:
        reference.assert_equal_steps(steps, expected, **tolerance)
        before = dict(Model().named_parameters())
        for step, in_one_process in zip(steps, expected, strict=True):
            # Weight decay and momentum would move a weight that got zeros for a gradient.
            unmoved = {name for name, weight in step.weights.items() if torch.equal(weight, before[name])}
            assert unmoved == {name for name, gradient in in_one_process.gradients.items() if not gradient.any()}
            before = step.weights


def stock_step(config, batch, zero):
    model = seeded_model(config)
    engine = sennit.parallelize(model, reference.sgd(model), zero=zero, precision="bf16", micro_batch=1)
    return record(engine, [batch])[0]


@pytest.mark.parametrize("zero", [1, 0])
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "deepseek_v32", "deepseek_v4", "glm_moe_dsa", "qwen3_5_moe"])
@pytest.mark.sweep(10)
def test_families_with_an_idle_indexer_or_vision_tower(family, zero):
    config = sample_config(family)
    if family == "qwen3_5_moe":  # Its causal language model has no tower.
        config.architectures = ["Qwen3_5MoeForConditionalGeneration"]
    config, batch = shrink(config), ragged_batch(4, 8)
    model, step = seeded_model(config), on_ranks(stock_step, 2, config, batch, zero)[0]
    assert step.loss == pytest.approx(reference.backward(model, batch, micro_batch=1)[0], rel=0.02)
    idle = {name: weight for name, weight in model.named_parameters() if weight.grad is None}
    assert idle and all(torch.equal(step.weights[name], weight) for name, weight in idle.items())
