"""Which quantized format a config names."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from sennit.errors import ModelError
from sennit.files.quantization import reading
from sennit.files.quantization.reading import MX_BLOCK, NVFP4_BLOCK, Join
from sennit.kernels.dequantize.formats import QuantFormat
from sennit.kernels.dequantize.rounding import POWER_OF_TWO


class Format(NamedTuple):
    name: str
    like: QuantFormat
    """What its experts' formats have in common, as far as a config tells."""
    join: Join


FP4_EXPERTS = QuantFormat("mxfp4", 0, 0, False, MX_BLOCK, POWER_OF_TWO)
MXFP4 = Format("MXFP4", FP4_EXPERTS, reading.join_mxfp4)
NVFP4 = Format("NVFP4", QuantFormat("mxfp4", 0, 0, block=NVFP4_BLOCK), reading.join_nvfp4)
MXFP8 = Format(
    "MXFP8", QuantFormat("fp8", 0, 0, False, MX_BLOCK, POWER_OF_TWO), partial(reading.join_fp8, (1, MX_BLOCK))
)


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    return config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config") or {}


def format_of(config: Mapping[str, Any], where: str) -> Format | None:
    """`config` is a config as a dict. Refuses a format that cannot be read."""
    settings = settings_of(config)
    if not settings:
        return None
    method = str(settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else "an unnamed format"))
    found: Format | str = method
    if method == "mxfp4":
        found = MXFP4._replace(join=reading.join_gpt_oss)
    elif method == "mxfp8":
        found = MXFP8
    elif method == "fp8":
        found = _block_fp8(settings, config)
    elif method == "compressed-tensors":
        found = _compressed_tensors(settings)
    elif method.startswith("modelopt"):
        algorithm = str(settings.get("quant_algo") or (settings.get("quantization") or {}).get("quant_algo"))
        found = {"NVFP4": NVFP4, "MXFP8": MXFP8}.get(algorithm, f"{method} ({algorithm})")
    if isinstance(found, str):
        raise ModelError(
            f"{where} is quantized with {found}. Sennit reads MXFP4, NVFP4, MXFP8, block FP8 and compressed-tensors' "
            "symmetric INT4. Use such an edition of the model, or its bf16 one."
        )
    return found


def _block_fp8(settings: Mapping[str, Any], config: Mapping[str, Any]) -> Format | str:
    block = settings.get("weight_block_size")
    if not (isinstance(block, list | tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block)):
        return "FP8 without weight_block_size"
    has_fp4_experts = "fp4" in (settings.get("expert_dtype"), config.get("expert_dtype"))
    like = FP4_EXPERTS if has_fp4_experts else QuantFormat("fp8", 0, 0, block=block[1])
    return Format("block FP8", like, partial(reading.join_fp8, (block[0], block[1])))


def _compressed_tensors(settings: Mapping[str, Any]) -> Format | str:
    """The format, or a description of one that cannot be read."""
    schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    kinds = {(it.get("type"), it.get("num_bits"), it.get("symmetric", True), it.get("group_size")) for it in schemes}
    if len(kinds) == 1 and not settings.get("transform_config"):
        match settings.get("format"), *next(iter(kinds)):
            case "pack-quantized", "int", 4, True, group_size:
                group = max(0, group_size or 0)
                like = QuantFormat("int4", 0, 0, False, group or 2**31, "bfloat16")
                return Format("INT4", like, partial(reading.join_int4, group))
            case "mxfp4-pack-quantized", "float", 4, True, 32:
                return MXFP4
            case "nvfp4-pack-quantized", "float", 4, True, 16:
                return NVFP4
            case "mxfp8-quantized", "float", 8, True, 32:
                return MXFP8
    names = sorted({f"{'' if symmetric else 'a'}symmetric {kind}{bits}" for kind, bits, symmetric, _ in kinds})
    return f"compressed-tensors ({', '.join([str(settings.get('format')), *names])})"
