"""Routers that follow given routes, against stock models whose experts are handed those routes."""

from functools import partial

import pytest
import torch
import transformers

import reference
import sennit
from families import COMMON, GROUPED, LATENT, ragged_batch, randomise, tiny_model
from harness import on_ranks
from parity import train_engine

BATCH = ragged_batch(3, 9)


def deepseek_v2():
    torch.manual_seed(0)
    sizes = COMMON | GROUPED | LATENT | {"num_key_value_heads": 4, "topk_method": "group_limited_greedy"}
    return randomise(transformers.DeepseekV2ForCausalLM(transformers.DeepseekV2Config(**sizes)))


def normalised(weights):
    return weights / weights.sum(-1, keepdim=True)


ROUTERS = {
    "softmax": (partial(tiny_model, "mixtral"), lambda logits, at: normalised(logits.softmax(-1).gather(1, at))),
    "sigmoid, in groups": (
        partial(tiny_model, "deepseek_v3"),
        lambda logits, at: 2.5 * normalised(logits.sigmoid().gather(1, at)),
    ),
    "softmax, in groups": (deepseek_v2, lambda logits, at: logits.softmax(-1).gather(1, at)),
    "sigmoid": (
        partial(tiny_model, "glm4_moe", n_group=1),
        lambda logits, at: normalised(logits.sigmoid().gather(1, at)),
    ),
}


def blocks_of(model):
    return [each for each in model.modules() if hasattr(getattr(each, "experts", None), "has_gate")]


def following(model, routes, weights_of):
    def hand_over(block, layer, _experts, inputs):
        given = routes[:, :, layer].flatten(0, 1)
        index = torch.where(given < 0, inputs[1], given)
        return inputs[0], index, weights_of(inputs[0] @ block.gate.weight.T, index)

    for layer, block in enumerate(blocks_of(model)):
        block.experts.register_forward_pre_hook(partial(hand_over, block, layer))
    return model


@pytest.mark.parametrize("options", [{"ep": 2, "recompute": True}, {"pp": 2}, {"cp": 2}], ids=str)
@pytest.mark.parametrize("kind", ROUTERS)
@pytest.mark.sweep(4)
def test_other_routes_give_the_references_gradients(kind, options):
    make, weights_of = ROUTERS[kind]
    routes = torch.rand(3, 9, len(blocks_of(make())), 8, generator=torch.manual_seed(1)).topk(2).indices
    routes[1, :3] = -1
    got = on_ranks(train_engine, 2, make, [BATCH | {"routed_experts": routes}], options)[0]
    model = following(make(), routes, weights_of)
    reference.assert_equal_steps(got, reference.train(model, reference.sgd(model), [BATCH]))


@pytest.mark.parametrize("kind", ROUTERS)
def test_a_models_own_routes_change_nothing(kind):
    make, chosen = ROUTERS[kind][0], []
    for block in blocks_of(model := make()):
        block.experts.register_forward_pre_hook(lambda _, inputs: chosen.append(inputs[1].view(3, 9, 2)))
    model(**BATCH)
    replayed = train_engine(make, [BATCH | {"routed_experts": torch.stack(chosen, dim=2).int()}], {})
    reference.assert_equal_steps(replayed, train_engine(make, [BATCH], {}), tolerance=0)


def test_routes_that_cannot_be_followed_are_refused():
    engine, routes = sennit.parallelize(tiny_model("mixtral"), None), torch.arange(2).expand(3, 9, 2, 2)
    for bad, message in ((routes[:, 1:], r"\[3, 9, 2, 2\]"), (routes + 7, "from 0 to 7"), (routes * 0, "twice")):
        with pytest.raises(sennit.DataError, match=message):
            engine.log_probs(BATCH | {"routed_experts": bad})
    phimoe = transformers.PhimoeForCausalLM(transformers.PhimoeConfig(**COMMON))
    with pytest.raises(sennit.DataError, match=r"layers\.0\.mlp\.experts does not choose"):
        sennit.parallelize(phimoe, None).log_probs(BATCH | {"routed_experts": routes})
