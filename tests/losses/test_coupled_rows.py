"""Where the rows of a pass affect each other, the result still does not follow the layout."""

from functools import partial

import pytest
import torch
import transformers
from torch import nn

import reference
import sennit
from families import COMMON, tiny_model
from harness import on_ranks
from parity import record, train_engine
from sennit.probe.rope import length_dependent_ropes

FACTORS = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "original_max_position_embeddings": 16}
ROPES = {
    "phi3": {"original_max_position_embeddings": 16, "rope_parameters": {"rope_type": "longrope", **FACTORS}},
    "llama": {"max_position_embeddings": 16, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}},
    "phimoe": {"rope_parameters": {"rope_type": "longrope", "short_mscale": 1.0, "long_mscale": 1.5, **FACTORS}},
}


def with_rope(family):
    torch.manual_seed(0)
    settings = COMMON | {"pad_token_id": 0, "eos_token_id": 1, "num_local_experts": 4} | ROPES[family]
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings)).eval()


def each_document_alone(make_model, documents):
    gradients, labels = [], sum(len(ids) - 1 for ids in documents)
    for ids in documents:
        model = make_model()
        (model(input_ids=ids[None], labels=ids[None], use_cache=False).loss * (len(ids) - 1) / labels).backward()
        gradients.append({name: weight.grad for name, weight in model.named_parameters()})
    return {name: sum(each[name] for each in gradients) for name in gradients[0]}


@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_rotary_angles_follow_a_documents_own_length(family):
    ids = torch.randint(2, 60, (3, 24), generator=torch.Generator().manual_seed(0))
    positions = torch.arange(24) % torch.tensor([[24], [18], [12]])
    batch = {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions}
    model, documents = partial(with_rope, family), ids.flatten().split([24, 18, 6, 12, 12])
    for layout in ({}, {"tp": 2}):
        (step,) = on_ranks(train_engine, 2, model, [batch], layout)[0]
        reference.assert_equal_tensors(step.gradients, each_document_alone(model, documents))


def test_only_rotaries_that_couple_rows_are_found():
    assert [len(length_dependent_ropes(with_rope(family))) for family in ROPES] == [1, 1, 1]
    assert not any(length_dependent_ropes(tiny_model(family)) for family in ("gpt_oss", "gemma2", "deepseek_v3"))


class Centred(nn.Module):
    def __init__(self, couples):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.couples = nn.Linear(4, 4), couples

    def forward(self, rows):
        return self.layer(rows - rows.mean(dim=0) * self.couples).square().mean()


def gradients_and_rows_seen(couples, batch):
    model, seen = Centred(couples), []
    model.register_forward_pre_hook(lambda _, args, kwargs: seen.append(len(kwargs["rows"])), with_kwargs=True)
    return record(sennit.parallelize(model, reference.sgd(model)), [batch])[0].gradients, seen[-1]


@pytest.mark.parametrize(("couples", "rows"), [(True, 6), (False, 3)])
def test_a_model_of_ones_own_that_mixes_rows_sees_the_whole_batch(couples, rows):
    model, batch = Centred(couples), {"rows": torch.randn(6, 4)}
    model(**batch).backward()
    gradients, seen = on_ranks(gradients_and_rows_seen, 2, couples, batch)[0]
    reference.assert_equal_tensors(gradients, {name: weight.grad for name, weight in model.named_parameters()})
    assert seen == rows
