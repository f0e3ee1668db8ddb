"""Reads quantized tensors. The codes and the scales of each become one entry of plain values."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from sennit.errors import ModelError
from sennit.files.entries import TYPES, Entry
from sennit.files.quantization.encoding import Encoding, Quantized
from sennit.kernels.dequantize.formats import QuantFormat
from sennit.kernels.dequantize.rounding import POWER_OF_TWO, Rounding

FOR_ACTIVATIONS = re.compile(r"[._](input_(global_)?scale|activation_scale|qscale_act|[kv]_scale|kv_scale)$")
"""Scales that only a quantized kernel has a use for."""
MX_BLOCK = 32
NVFP4_BLOCK = 16


class Companions:
    """The entries that have not yet been joined with a tensor's codes."""

    def __init__(self, entries: Sequence[Entry], format_name: str) -> None:
        self.left = {entry.key: entry for entry in entries}
        self.taken: list[Entry] = []
        self._format_name = format_name

    def take(self, codes: Entry, keys: Sequence[str], shape: Sequence[int] | None) -> Entry:
        """The first of `keys` that the files have. A `shape` of None means one number."""
        key = next((key for key in keys if key in self.left), None)
        if key is None:
            raise ModelError(
                f"{codes.file} holds {codes.key} in {self._format_name}, but not its {keys[0]}. Download it again."
            )
        entry = self.left.pop(key)
        if entry.shape not in ([(), (1,)] if shape is None else [tuple(shape)]):
            raise ModelError(
                f"{entry.file} gives {key} the shape {list(entry.shape)}, but {codes.key} and the config need "
                f"{list(shape or ())}. Use the config that was saved with these weights."
            )
        self.taken.append(entry)
        return entry


Join = Callable[[Entry, Companions], Quantized | None]
"""Gives None if the entry holds no quantized tensor's codes."""


def dequantized(entries: Sequence[Entry], format_name: str, join: Join) -> list[Entry]:
    companions = Companions(entries, format_name)
    left = companions.left
    joined = []
    for entry in entries:
        companions.taken.clear()
        if entry.key in left and (quantized := join(entry, companions)):
            joined.append(replace(quantized, stored=(left.pop(entry.key), *companions.taken)))
    if ordered := next((key for key in left if key.endswith(".weight_g_idx")), None):
        raise ModelError(f"{left[ordered].file} has {ordered}, and groups in activation order cannot be read.")
    return [*joined, *(entry for key, entry in left.items() if not FOR_ACTIVATIONS.search(key))]


def join_gpt_oss(blocks: Entry, companions: Companions) -> Quantized | None:
    """Blocks are [experts, out, in / 32, 16], each scaled by a power of two. The model's stack is transposed."""
    if not blocks.key.endswith("_blocks") or blocks.dtype != "U8" or len(blocks.shape) != 4:
        return None
    key = blocks.key.removesuffix("_blocks")
    experts, outputs, groups, width = blocks.shape
    scales = companions.take(blocks, [f"{key}_scales"], blocks.shape[:3])

    def read_parts(rows: range) -> tuple[Tensor, Tensor]:
        return blocks.read(rows).flatten(2), scales.read(rows).view(torch.float8_e8m0fnu)

    quant_format = QuantFormat("mxfp4", outputs, 2 * groups * width, True, 2 * width, POWER_OF_TWO)
    rounding = Rounding("mxfp4", (1, 2 * width), POWER_OF_TWO, transposed=True)
    encoding = Encoding(rounding, blocks.key, "U8", scales.key, scales.dtype, has_block_dimension=True)
    shape = experts, quant_format.columns, outputs
    return Quantized(blocks.file, key, shape, "BF16", 0, quant_format, read_parts, encoding)


def join_fp8(block: tuple[int, int], codes: Entry, companions: Companions) -> Quantized | None:
    """The block's size is the config's: a last, partial block means that the scales' shape does not tell it."""
    if len(codes.shape) < 2:
        return None
    if codes.dtype == "I8" and not companions.left.keys().isdisjoint(_scale_keys(codes.key)):
        # DeepSeek-V4 has its experts in MXFP4, beside other layers in block FP8.
        return _join_fp4(codes.key, codes, companions)
    if codes.dtype != "F8_E4M3":
        return None
    height, width = block
    *experts, outputs, inputs = codes.shape
    scales = companions.take(codes, _scale_keys(codes.key), (*experts, -(-outputs // height), -(-inputs // width)))
    scale_type = _scale_type(scales, may_be_exponent=True)
    # MXFP8 has so many scales that fp32 ones would take an eighth more memory.
    kept_type = scale_type if height == 1 and scale_type == POWER_OF_TWO else "float32"

    def read_parts(rows: range) -> tuple[Tensor, Tensor]:
        """Each row gets its blocks' scales, so that matrices can be joined where a block is partial."""
        by_block, mine = (scales.read(rows), range(outputs)) if experts else (scales.read(), rows)
        by_block = by_block.view(getattr(torch, scale_type)).float()
        by_row = by_block[..., torch.arange(mine.start, mine.stop) // height, :]
        return codes.read(rows).view(torch.uint8), by_row.to(getattr(torch, kept_type))

    quant_format = QuantFormat("fp8", outputs, inputs, block=width, scale_type=kept_type)
    encoding = Encoding(Rounding("fp8", block, scale_type), codes.key, codes.dtype, scales.key, scales.dtype)
    return Quantized(codes.file, codes.key, codes.shape, "BF16", 0, quant_format, read_parts, encoding)


def join_mxfp4(codes: Entry, companions: Companions) -> Quantized | None:
    if not codes.key.endswith(".weight_packed") or codes.dtype != "U8" or len(codes.shape) != 2:
        return None
    return _join_fp4(codes.key.removesuffix("_packed"), codes, companions)


def _join_fp4(key: str, codes: Entry, companions: Companions) -> Quantized:
    *experts, outputs, pairs = codes.shape
    scales = companions.take(codes, _scale_keys(key), (*experts, outputs, -(-2 * pairs // MX_BLOCK)))
    scale_type = _scale_type(scales, may_be_exponent=True)

    def read_parts(rows: range) -> tuple[Tensor, Tensor]:
        return codes.read(rows).view(torch.uint8), scales.read(rows).view(getattr(torch, scale_type))

    quant_format = QuantFormat("mxfp4", outputs, 2 * pairs, False, MX_BLOCK, scale_type)
    encoding = Encoding(Rounding("mxfp4", (1, MX_BLOCK), scale_type), codes.key, codes.dtype, scales.key, scales.dtype)
    return Quantized(codes.file, key, (*experts, outputs, 2 * pairs), "BF16", 0, quant_format, read_parts, encoding)


def join_nvfp4(codes: Entry, companions: Companions) -> Quantized | None:
    """FP4 codes, an FP8 scale for each 16 of them, and one more scale for the whole tensor."""
    key = codes.key.removesuffix("_packed")
    if not key.endswith(".weight") or codes.dtype != "U8" or len(codes.shape) != 2:
        return None
    outputs, pairs = codes.shape
    scales = companions.take(codes, [f"{key}_scale"], (outputs, -(-2 * pairs // NVFP4_BLOCK)))
    _scale_type(scales)
    # compressed-tensors divides by its tensor's scale, and NVIDIA's Model Optimizer multiplies.
    divides = key != codes.key
    overall = companions.take(codes, [f"{key}_global_scale" if divides else f"{key}_scale_2"], None)

    def read_parts(rows: range) -> tuple[Tensor, Tensor]:
        combine = torch.div if divides else torch.mul
        return codes.read(rows), combine(scales.read(rows).float(), overall.read().float())

    quant_format = QuantFormat("mxfp4", outputs, 2 * pairs, False, NVFP4_BLOCK, "float32")
    return Quantized(codes.file, key, (outputs, 2 * pairs), "BF16", 0, quant_format, read_parts, None)


def join_int4(group: int, words: Entry, companions: Companions) -> Quantized | None:
    """Eight values, each plus 8, in an int32. A `group` of 0 means one scale for each row."""
    if not words.key.endswith(".weight_packed") or words.dtype != "I32" or len(words.shape) != 2:
        return None
    key = words.key.removesuffix("_packed")
    outputs, inputs = companions.take(words, [f"{key}_shape"], (2,)).read().tolist()
    if words.shape != (outputs, -(-inputs // 8)):
        raise ModelError(f"{words.file}: {words.key} does not hold the {outputs} x {inputs} values of {key}_shape.")
    length = group or inputs
    scales = companions.take(words, [f"{key}_scale"], (outputs, -(-inputs // length)))
    scale_type = _scale_type(scales)

    def read_parts(rows: range) -> tuple[Tensor, Tensor]:
        return words.read(rows).view(torch.uint8)[:, : -(-inputs // 2)], scales.read(rows)

    quant_format = QuantFormat("int4", outputs, inputs, False, length, scale_type)
    rounding = Rounding("int4", (1, length), scale_type)
    encoding = Encoding(rounding, words.key, "I32", scales.key, scales.dtype, shape_key=f"{key}_shape")
    return Quantized(words.file, key, (outputs, inputs), "BF16", 0, quant_format, read_parts, encoding)


def _scale_keys(key: str) -> list[str]:
    """The usual name, then those of compressed-tensors, DeepSeek-V4 and Mistral."""
    layer = key.removesuffix(".weight")
    return [f"{key}_scale_inv", f"{key}_scale", f"{layer}.scale", f"{layer}.qscale_weight"]


def _scale_type(scales: Entry, may_be_exponent: bool = False) -> str:
    if may_be_exponent and scales.dtype == "U8":
        return POWER_OF_TWO
    if not TYPES[scales.dtype].is_floating_point:
        raise ModelError(
            f"{scales.file} stores {scales.key} as {scales.dtype}, which is no type for a scale. "
            "Use the model's bf16 edition."
        )
    return str(TYPES[scales.dtype]).removeprefix("torch.")
