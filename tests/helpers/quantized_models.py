"""Small models that are wide enough to be quantized, and quantized files as transformers reads them."""

import json
import warnings
from unittest import mock

import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from data_cases import byte_tokenizer
from families import tiny_config
from runs import weights

SIZES = {"hidden_size": 64, "intermediate_size": 192, "moe_intermediate_size": 192, "head_dim": 32, "vocab_size": 264}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 4}
DEQUANTIZING = {
    "fp8": transformers.FineGrainedFP8Config,
    "mxfp8": transformers.FineGrainedFP8Config,
    "mxfp4": transformers.Mxfp4Config,
    "compressed-tensors": transformers.CompressedTensorsConfig,
}


def write_model(family, folder):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        tiny_config(family, initializer_range=0.1, **SIZES)
    ).bfloat16()
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model


def load(folder, dtype=torch.bfloat16):
    config = json.loads((folder / "config.json").read_text())
    method = config.get("quantization_config", {}).get("quant_method")
    if method == "fp8" and config["model_type"] == "granitemoe":
        return _load_as_on_a_gpu(folder, dtype)
    keywords = {"quantization_config": DEQUANTIZING[method](dequantize=True)} if method else {}
    with warnings.catch_warnings(action="ignore"):
        model, found = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, experts_implementation="eager", output_loading_info=True, **keywords
        )
    assert not found["missing_keys"] and not found["unexpected_keys"], found
    return model


def _load_as_on_a_gpu(folder, dtype):
    """transformers takes the scales of FP8 stacks only where it keeps them in FP8. Its own code then dequantizes."""
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        kept, found = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"], found
    state = kept.state_dict()
    for name in [name for name in state if f"{name}_scale_inv" in state]:
        state[name] = Fp8Dequantize(None)._dequantize_one(state[name], state.pop(f"{name}_scale_inv"), dtype)
    del kept.config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(kept.config, dtype=dtype, experts_implementation="eager")
    model.load_state_dict(state)
    return model


def as_loaded(folder):
    return {name: each.detach() for name, each in load(folder).named_parameters()}


def bytes_of(folder):
    return {
        key: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes())
        for key, tensor in weights(folder).items()
    }
