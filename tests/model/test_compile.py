"""compile=True. More layouts, and the real compiler, are in test_compiled_layouts.py."""

import pytest
from torch import nn

import reference
import sennit
from compile_cases import assert_compiled_parity
from families import deep, ragged_batch, tiny_model
from sennit.model.speed.compiling import dense_parts


def test_compiled_blocks_equal_one_process():
    batches = [ragged_batch(2, 9, seed=1), ragged_batch(2, 9, seed=2)]
    assert_compiled_parity(deep("mixtral", 2), 2, batches, ep=2, zero=3, recompute=True)


def test_the_parts_are_the_largest_modules_with_no_router_or_experts():
    block = tiny_model("qwen2_moe").model.layers[0]
    parts = list(dense_parts(block, {block.mlp.gate, block.mlp.experts}))
    assert parts == [block.self_attn, block.mlp.shared_expert, block.input_layernorm, block.post_attention_layernorm]
    assert list(dense_parts(block, set())) == [block]


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "compile=True, but the model has no blocks"), ({"pp": 2, "schedule": "zero-bubble"}, "Use another schedule")],
)
def test_refusals(options, message):
    model = nn.Linear(2, 2)
    with pytest.raises(sennit.SennitError, match=message):
        sennit.parallelize(model, reference.sgd(model), compile=True, **options)
