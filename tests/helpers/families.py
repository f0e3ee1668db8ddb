"""Tiny stock models, and awkward batches for them."""

from functools import partial

import pytest
import torch
import transformers

VOCABULARY = 61
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
}
TOP_2 = {"num_experts_per_tok": 2}
GROUPED = TOP_2 | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "moe_intermediate_size": 16}
GROUPED |= {"first_k_dense_replace": 1, "n_shared_experts": 1}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
MOE = {
    "mixtral": TOP_2 | {"num_local_experts": 8},
    "qwen2_moe": TOP_2 | {"num_experts": 8, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 24},
    "qwen3_moe": TOP_2 | {"num_experts": 8, "moe_intermediate_size": 16, "head_dim": 8},
    "olmoe": TOP_2 | {"num_experts": 8, "pad_token_id": 1, "eos_token_id": 2},
    "granitemoe": TOP_2 | {"num_local_experts": 8, "logits_scaling": 2.0, "embedding_multiplier": 3.0},
    "deepseek_v3": GROUPED | LATENT | {"num_key_value_heads": 4},
    "glm4_moe": GROUPED | {"head_dim": 8},
    "gpt_oss": TOP_2 | {"num_local_experts": 8, "head_dim": 8, "sliding_window": 4, "rope_parameters": None},
}
DENSE = {"llama": {}, "gemma2": {"head_dim": 8, "final_logit_softcapping": 3.0, "sliding_window": 4}}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5}
CLASSES = {
    family: transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[family]] for family in MOE | DENSE
}
# Granite records no router logits in transformers 5.17.
WITH_ROUTER_LOGITS = [family for family in MOE if "router_logits" in CLASSES[family]._can_record_outputs]
WITH_BALANCE_LOSS = [family for family in WITH_ROUTER_LOGITS if family not in ("deepseek_v3", "glm4_moe")]


def if_installed(*families):
    """Cases for a test. Those of families that are newer than the installed transformers are skipped."""
    return [
        pytest.param(name, marks=pytest.mark.skipif(name not in transformers.CONFIG_MAPPING, reason="too new"))
        for name in families
    ]


def tiny_config(family, **overrides):
    return transformers.AutoConfig.for_model(family, **COMMON | (MOE | DENSE)[family] | overrides)


def tiny_model(family, **overrides):
    torch.manual_seed(0)
    return randomise(CLASSES[family](tiny_config(family, **overrides)))


def randomise(model):
    """Biases that start at zero, and norms that start at one, hide mistakes."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            if tensor.is_floating_point() and (tensor == tensor.flatten()[0]).all():
                tensor.add_(torch.randn_like(tensor) * 0.1)
    return model


def ragged_batch(rows, length, seed=0):
    generator = torch.Generator().manual_seed(seed)
    input_ids = torch.randint(2, VOCABULARY, (rows, length), generator=generator)
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1), generator=generator)
    return {"input_ids": input_ids, "attention_mask": mask.long(), "labels": input_ids.masked_fill(~mask, -100)}


def awkward_batches():
    """Uneven over any number of ranks, then fewer rows than ranks, and each of another length."""
    return [ragged_batch(5, 9, seed=1), ragged_batch(1, 6, seed=2), ragged_batch(3, 12, seed=3)]


def force_routing(model, experts):
    """Sends every token to these experts, whatever the router says."""
    for module in model.modules():
        if hasattr(module, "has_gate"):
            module.register_forward_pre_hook(
                lambda _, inputs: (inputs[0], torch.tensor(experts).to(inputs[1]).expand_as(inputs[1]), inputs[2])
            )
    return model


def deep(family, layers=4, **overrides):
    balance = BALANCED if family in WITH_BALANCE_LOSS else {}
    return partial(tiny_model, family, num_hidden_layers=layers, **balance | overrides)
