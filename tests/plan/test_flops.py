"""The FLOPs that a step needs, against PyTorch's count of what the stock model runs."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from families import CLASSES, tiny_config, tiny_model
from installed_families import moe_families, sample_config
from sennit.model.building.from_config import build_model
from sennit.model.lora import add_lora
from sennit.model.structure import count_experts, find_experts
from sennit.plan.flops import FlopCounter

aten = torch.ops.aten
ROWS, LENGTH, CHOICES = 2, 4, 2
IDS = torch.arange(ROWS * LENGTH).view(ROWS, LENGTH)


def needed(model, batch, tokens=ROWS * LENGTH, labels=ROWS * LENGTH):
    return FlopCounter(model).count(batch, labels, [[CHOICES * tokens]] * len(find_experts(model)))


def counted_by_pytorch(model):
    with FlopCounterMode(display=False) as mode:
        model(input_ids=IDS).logits.sum().backward()
    counts = mode.get_flop_counts()
    angles = sum(ops.get(aten.bmm, 0) for path, ops in counts.items() if path.endswith("rotary_emb"))
    attention = counts["Global"][aten.bmm] - angles
    # Eager attention also scores the keys that a query may not see.
    causal_share = (LENGTH + 1) / (2 * LENGTH)
    return counts["Global"].get(aten.mm, 0) + counts["Global"].get(aten.addmm, 0) + attention * causal_share


def eager(family):
    return tiny_model(family, attn_implementation="eager", experts_implementation="eager")


@pytest.mark.parametrize("family", CLASSES)
def test_it_is_what_the_stock_model_multiplies(family):
    model = eager(family)
    assert needed(model, {"input_ids": IDS}) == counted_by_pytorch(model)


@pytest.mark.parametrize("trainable", ["embed_tokens", "lm_head", "layers.1.input_layernorm"])
def test_frozen_weights_get_no_gradient_and_backward_stops_at_the_first_that_trains(trainable):
    model = eager("qwen3_moe")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trainable in name)
    assert needed(model, {"input_ids": IDS}) == counted_by_pytorch(model)


def test_an_adapter_adds_its_two_thin_products_for_the_chosen_experts_only():
    frozen, model = eager("qwen3_moe").requires_grad_(False), add_lora(eager("qwen3_moe"), 2)
    for each in (frozen, model):
        each.get_input_embeddings().requires_grad_()
    attention, expert = 2 * (32 + 32) + 2 * (32 + 16), (32 + 32) + (16 + 32)  # The widths in and out of each matrix.
    added = needed(model, {"input_ids": IDS}) - needed(frozen, {"input_ids": IDS})
    assert added == 6 * 2 * (attention + CHOICES * expert) * 2 * IDS.numel()


def test_padding_is_free_and_packed_documents_cost_what_they_do_alone():
    model, ids = tiny_model("mixtral"), torch.zeros(1, 9, dtype=torch.int64)
    alone = [needed(model, {"input_ids": ids[:, :length]}, length, 1) for length in (3, 4)]
    assert needed(model, {"input_ids": ids, "attention_mask": (torch.arange(9) < 3)[None].long()}, 3, 1) == alone[0]
    packed = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 4, 5]]), "real_tokens": (torch.arange(9) < 7)[None]}
    assert needed(model, {"input_ids": ids, **packed}, 7, 2) == sum(alone)


@pytest.mark.parametrize(("family", "windowed_layers"), [("mixtral", 2), ("gpt_oss", 1)])
def test_a_window_hides_the_keys_beyond_it(family, windowed_layers):
    wide, narrow = (
        needed(build_model(tiny_config(family, sliding_window=window), False, {}), {"input_ids": IDS})
        for window in (4, 3)
    )
    assert wide - narrow == windowed_layers * ROWS * 12 * 32


@pytest.mark.slow
@pytest.mark.parametrize("family", moe_families())
def test_a_token_of_each_family_costs_about_six_for_each_weight_that_it_meets(family):
    model = build_model(sample_config(family), False, {})
    every_expert = [[1] * count_experts(layer) for layer in find_experts(model).values()]
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    weights = (set(model.get_decoder().parameters()) - tables) | {model.get_output_embeddings().weight}
    flops = FlopCounter(model).count({"input_ids": IDS[:1, :1]}, 1, every_expert)
    assert flops == pytest.approx(6 * sum(weight.numel() for weight in weights), rel=0.02)
