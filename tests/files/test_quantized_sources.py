"""NVFP4, MXFP8, and FP8 under DeepSeek-V4's and Mistral's names. The files are written from the formats' definitions."""

import json
import re

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationScheme
from safetensors.torch import save_file

import reference
import sennit
from families import ragged_batch
from quantized_models import as_loaded, bytes_of, write_model
from runs import weights
from sennit.model.lora import add_lora

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}


def compressed(form, bits, group, strategy):
    scheme = {"type": "float", "num_bits": bits, "symmetric": True, "group_size": group, "strategy": strategy}
    settings = {"quant_method": "compressed-tensors", "format": form, "quantization_status": "compressed"}
    return settings | {"config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme}}, "ignore": ["lm_head"]}


SETTINGS = {
    "Model Optimizer's NVFP4": {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    "compressed-tensors' NVFP4": compressed("nvfp4-pack-quantized", 4, 16, "tensor_group"),
    "compressed-tensors' MXFP8": compressed("mxfp8-quantized", 8, 32, "group"),
    "MXFP8": {"quant_method": "mxfp8", "activation_scheme": "dynamic", "weight_block_size": [1, 32]},
    "DeepSeek-V4": BLOCK_FP8 | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"},
    "Mistral": BLOCK_FP8,
}


def random_tensors(maker, key, shape):
    """The values, and the tensors that stand for them."""
    layer = key.removesuffix(".weight")
    is_fp4 = "NVFP4" in maker or (maker == "DeepSeek-V4" and ".experts." in key)
    block = (1, 16) if "NVFP4" in maker else (1, 32) if is_fp4 or "MXFP8" in maker else (32, 32)
    exponents = torch.randint(119, 122, (shape[0] // block[0], shape[1] // block[1]), dtype=torch.uint8)
    scales = 2.0 ** (exponents.float() - 127)
    if is_fp4:
        nibbles = torch.randint(16, shape)
        numbers, codes = FP4[nibbles], (nibbles[:, ::2] + 16 * nibbles[:, 1::2]).to(torch.uint8)
    else:
        codes = (torch.randn(shape) * 4).to(torch.float8_e4m3fn)
        numbers = codes.float()
    if "NVFP4" in maker:
        by_block = (torch.rand(scales.shape) + 1).to(torch.float8_e4m3fn)
        scales = by_block.float() / 64
    tensors = {
        "Model Optimizer's NVFP4": lambda: (
            {key: codes, f"{key}_scale": by_block, f"{key}_scale_2": torch.tensor(1 / 64)}
            | {f"{layer}.input_scale": torch.tensor(1.0)}
        ),
        "compressed-tensors' NVFP4": lambda: (
            {f"{key}_packed": codes, f"{key}_scale": by_block, f"{key}_global_scale": torch.tensor([64.0])}
        ),
        "compressed-tensors' MXFP8": lambda: {key: codes, f"{key}_scale": exponents},
        "MXFP8": lambda: {key: codes, f"{key}_scale_inv": exponents},
        "DeepSeek-V4": lambda: (
            {key: codes.view(torch.int8) if is_fp4 else codes, f"{layer}.scale": exponents.view(torch.float8_e8m0fnu)}
        ),
        "Mistral": lambda: {key: codes, f"{layer}.qscale_weight": scales.bfloat16()},
    }[maker]()
    return numbers * torch.kron(scales, torch.ones(block)), tensors


@pytest.mark.parametrize("maker", SETTINGS)
def test_it_is_read_exactly_trains_and_is_written_back(maker, tmp_path):
    write_model("qwen3_moe", source := tmp_path / "source")
    write_model("qwen3_moe", plain := tmp_path / "plain")
    values, shipped = weights(source), {}
    for key, tensor in values.items():
        is_quantized = re.search(r"proj\.weight$", key)
        values[key], tensors = random_tensors(maker, key, tensor.shape) if is_quantized else (tensor, {key: tensor})
        shipped |= tensors
    save_file(values, plain / "model.safetensors")
    save_file(shipped, source / "model.safetensors")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"quantization_config": SETTINGS[maker]}))
    if "compressed-tensors" in maker:  # transformers misreads the experts of these two.
        layer = "model.layers.0.mlp.experts.0.up_proj."
        stored = {key.removeprefix(layer): tensor for key, tensor in shipped.items() if key.startswith(layer)}
        scheme = QuantizationScheme(**SETTINGS[maker]["config_groups"]["group_0"])
        theirs = BaseCompressor.get_value_from_registry(SETTINGS[maker]["format"]).decompress(stored, scheme)
        assert torch.equal(theirs["weight"].float(), values[f"{layer}weight"])
    elif "Model Optimizer" not in maker:
        torch.testing.assert_close(as_loaded(source), as_loaded(plain), rtol=0, atol=0)

    engines = []
    for folder in (source, plain):
        torch.manual_seed(0)
        model = add_lora(sennit.open_model(folder), 2)
        engines.append(sennit.parallelize(model, reference.sgd(model)))
        engines[-1].forward_backward(ragged_batch(2, 9))
    torch.testing.assert_close(*(engine.full_parameters() for engine in engines), rtol=0, atol=0)
    reference.assert_equal_tensors(*(engine.full_gradients() for engine in engines))
    assert any(weight.quant_format for weight in engines[0].rank_state.weights)

    if "NVFP4" in maker:
        with pytest.raises(sennit.ModelError, match="does not write it"):
            engines[0].export(tmp_path / "out", "quantized")
    else:
        engines[0].export(tmp_path / "out", "quantized")
        assert bytes_of(tmp_path / "out") == bytes_of(source)
