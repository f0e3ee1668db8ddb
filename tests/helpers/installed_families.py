"""Finds the installed transformers' Mixture-of-Experts families. No list of them is kept by hand."""

import copy
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES as CAUSAL
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES as MULTIMODAL

SEAM = "@use_experts_implementation"
_GEMMA = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 64}
_INDEXER = {"budget": 2048, "compress_ratio": 4, "head_dim": 256, "kv_heads": 1, "n_heads": 4}
_QWEN = {f"indexer_{name}": value for name, value in _INDEXER.items()}
COMPLETIONS: dict[str, dict[str, Any]] = {
    "bert": {"is_decoder": True},
    "deepseek_v2": {"num_experts_per_tok": 2, "moe_intermediate_size": 1408},
    "deepseek_ocr2": {"text_config": {"num_experts_per_tok": 2, "mlp_layer_types": ["dense"] + ["sparse"] * 31}},
    "dots1": {"n_routed_experts": 8, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "ernie4_5_vl_moe": {"text_config": {"rope_parameters": {"rope_theta": 5e5, "mrope_section": [22, 22, 20]}}},
    "gemma4": {"text_config": _GEMMA},
    "gemma4_text": _GEMMA,
    "glm4v_moe": {
        "text_config": {"head_dim": 128, "rope_parameters": {"rope_theta": 1e4, "mrope_section": [8, 12, 12]}}
    },
    "hunyuan_v1_moe": {"head_dim": 128, "num_experts": 8, "moe_topk": 2},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 8},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 151652},
    "qwen4_exp": {"text_config": _QWEN},
    "qwen4_exp_text": _QWEN,
    "step3p7": {"text_config": {"sliding_window": 512}},
}
UNCHECKED = {"diffusion_gemma": "it is not a causal language model", "inkling_mm_model": "it needs SciPy"}


def moe_families() -> list[str]:
    """The model types of the causal language models whose experts have the shared interface."""
    return sorted(filter(_has_seam, CAUSAL))


def multimodal_moe_families() -> list[str]:
    """Those whose multimodal class `moe_families` does not give. Kimi and Nemotron borrow their language models."""
    found = {*filter(_has_seam, MULTIMODAL), "kimi_k25", "llama4", "nemotron_h_omni"} & MULTIMODAL.keys()
    return sorted(family for family in found - UNCHECKED.keys() if CAUSAL.get(family) != MULTIMODAL[family])


def _has_seam(family: str) -> bool:
    folder = Path(transformers.__file__).with_name("models") / model_type_to_module_name(family)
    return any(SEAM in file.read_text("utf-8") for file in folder.glob("modeling_*.py"))


def sample_config(family: str) -> Any:
    """The family's default config, completed where that leaves out its experts or cannot be built."""
    config = transformers.AutoConfig.for_model(family, **copy.deepcopy(COMPLETIONS.get(family, {})))
    if family not in CAUSAL:  # A multimodal model.
        config.architectures = [MULTIMODAL[family]]
    return config
