"""Tiny random models whose files have a real release's structure: names, stacking, types, extra tensors, side files.

The packed formats are written from their definitions, and share no code with Sennit's reading.
"""

import json
import re

import torch
import transformers
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from data_cases import byte_tokenizer
from installed_families import sample_config
from runs import weights
from sennit.probe.shrink import seeded_model, shrink

RELEASES = {
    "Qwen3-MoE": ("qwen3_moe", "bf16"),
    "Qwen3-MoE FP8": ("qwen3_moe", "block FP8"),
    "Qwen3.5-MoE": ("qwen3_5_moe", "bf16"),
    "Qwen3-VL-MoE": ("qwen3_vl_moe", "bf16"),
    "gpt-oss": ("gpt_oss", "MXFP4"),
    "DeepSeek-V3": ("deepseek_v3", "block FP8"),
    "Kimi-K2.5": ("kimi_k25", "INT4"),
    "GLM-4.5": ("glm4_moe", "bf16"),
    "Gemma-4": ("gemma4", "bf16"),
    "Llama-4": ("llama4", "bf16"),
    "Nemotron-H": ("nemotron_h", "bf16"),
}
MULTIMODAL = ("qwen3_5_moe", "qwen3_vl_moe", "kimi_k25", "gemma4", "llama4")
BLOCK, GROUP = (12, 20), 8
"""They divide few of the tiny widths, so most last blocks are partial."""
SETTINGS = {
    "block FP8": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": BLOCK},
    "MXFP4": {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]},
    "INT4": {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {
            "group_0": {"weights": {"type": "int", "num_bits": 4, "symmetric": True, "group_size": GROUP}}
        },
    },
}
SIDE_FILES = {"LICENSE": "Terms.", "README.md": "# A model", ".gitattributes": "*.bin lfs", "figures/a.svg": "<svg/>"}


def small_config(family):
    config = sample_config(family)
    if family in MULTIMODAL:
        config.architectures = [
            transformers.models.auto.modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[family]
        ]
    config = shrink(config, ep=2)
    text = config.get_text_config()
    for name in ("vocab_size", "vocab_size_per_layer_input"):
        setattr(text, name, 264) if hasattr(text, name) else None
    if family == "gpt_oss":
        text.hidden_size, text.intermediate_size = 64, 32
    return config


def write_release(release, folder):
    """Returns the stock model, which transformers has loaded from the same tensors, unpacked and in fp32."""
    family, packing = RELEASES[release]
    model = seeded_model(small_config(family)).bfloat16()
    for name, parameter in model.named_parameters():
        if family == "gemma4" and "q_norm" in name:
            parameter.data /= 4  # As in `image_cases`: Gemma does not scale its scores, and random ones are chaotic.
    model.save_pretrained(folder, save_original_format=family != "qwen3_5_moe")
    plain, shipped = _as_shipped(family, weights(folder), model.config.get_text_config().num_hidden_layers), {}
    torch.manual_seed(0)
    for key, tensor in plain.items():
        pack = PACKERS.get(packing)
        plain[key], packed = (pack and pack(key, tensor)) or (tensor, {key: tensor})
        shipped |= packed
    save_file({key: tensor.float().contiguous() for key, tensor in plain.items()}, folder / "model.safetensors")
    stock = type(model).from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    for parameter in stock.parameters():
        parameter.data = parameter.data.clone()  # It is a view of the file, which is about to go.
    (folder / "model.safetensors").unlink()

    files = {key: f"model-0000{1 + place % 2}-of-00002.safetensors" for place, key in enumerate(sorted(shipped))}
    for file in set(files.values()):
        save_file({key: shipped[key].contiguous() for key in files if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    config = json.loads((folder / "config.json").read_text())
    if packing in SETTINGS:
        (config["text_config"] if family == "kimi_k25" else config)["quantization_config"] = SETTINGS[packing]
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save_pretrained(folder)
    others = {"original/model.safetensors": "Old weights.", "original/config.json": "{}", "consolidated.pth": "Old."}
    processors = {"preprocessor_config.json": "{}"} if family in MULTIMODAL else {}
    for name, text in (SIDE_FILES | processors | others).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return stock.train()


def _as_shipped(family, tensors, layers):
    last = {
        key: tensor.flip(0) for key, tensor in tensors.items() if f".layers.{layers - 1}." in key and "vis" not in key
    }
    if family in ("deepseek_v3", "glm4_moe"):  # A layer for multi-token prediction.
        tensors |= {key.replace(f".{layers - 1}.", f".{layers}.", 1): tensor for key, tensor in last.items()}
    if family in ("qwen3_5_moe", "nemotron_h"):
        tensors |= {f"mtp.layers.0.{key.partition(f'.{layers - 1}.')[2]}": tensor for key, tensor in last.items()}
    if family == "qwen3_5_moe":  # That layer's experts are not stacked.
        tensors["mtp.layers.0.mlp.experts.0.down_proj.weight"] = tensors.pop("mtp.layers.0.mlp.experts.down_proj")[0]
    if family == "qwen3_vl_moe":
        tensors |= {key: tensor.mT for key, tensor in tensors.items() if ".experts." in key}
    return {
        key: tensor.float() * 1.001 if key.endswith("correction_bias") else tensor for key, tensor in tensors.items()
    }


def _fp8(key, tensor):
    if not re.search(r"proj(_with_mqa)?\.weight$", key):
        return None
    codes, (height, width) = (tensor.float() * 400).to(torch.float8_e4m3fn), BLOCK
    scales = (0.5 + torch.rand(-(-len(tensor) // height), -(-tensor.shape[1] // width))) / 400
    by_value = torch.kron(scales, torch.ones(BLOCK))[: len(tensor), : tensor.shape[1]]
    return codes.float() * by_value, {key: codes, f"{key}_scale_inv": scales}


def _mxfp4(key, tensor):
    if not re.search(r"experts\.\w+_proj$", key):
        return None
    experts, inputs, outputs = tensor.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 123, blocks.shape[:3], dtype=torch.uint8)
    return convert_moe_packed_tensors(blocks, scales), {f"{key}_blocks": blocks, f"{key}_scales": scales}


def _int4(key, tensor):
    if not re.search(r"experts\.\d+\.\w+\.weight$", key):
        return None
    codes, scales = (
        torch.randint(-8, 8, tensor.shape),
        (torch.rand(len(tensor), tensor.shape[1] // GROUP) / 50).bfloat16(),
    )
    words = sum((codes[:, place::8] + 8) << 4 * place for place in range(8)).to(torch.int32)
    packed = {f"{key}_packed": words, f"{key}_scale": scales, f"{key}_shape": torch.tensor(tensor.shape)}
    return codes * torch.kron(scales.float(), torch.ones(1, GROUP)), packed


PACKERS = {"block FP8": _fp8, "MXFP4": _mxfp4, "INT4": _int4}
