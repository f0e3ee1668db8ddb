"""Reads the quantized formats that models ship in. A tensor's codes and scales become one entry of plain values."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sennit.errors import ModelError
from sennit.files.entries import TYPES, Entry
from sennit.kernels.dequantize.formats import QuantFormat

FOR_ACTIVATIONS = re.compile(r"[._](input_scale|activation_scale|[kv]_scale|kv_scale)$")
"""Scales that only a quantized kernel has a use for."""


@dataclass(frozen=True)
class Quantized(Entry):
    """Its values are read exactly, in fp32. Where it needs a type of its own, that is bf16."""

    quant_format: QuantFormat
    read_parts: Callable[[range], tuple[Tensor, Tensor]]
    """The codes and the scales of a run along the first dimension."""

    def read(self, rows: range | None = None) -> Tensor:
        values = self.quant_format.dequantize(*self.read_parts(range(self.shape[0]) if rows is None else rows))
        return values.mT if self.quant_format.transposed else values


class Format(NamedTuple):
    name: str
    like: QuantFormat
    """What its experts' formats have in common, as far as a config tells."""
    join: Callable[[Entry, Callable[..., Entry]], Quantized | None]
    """Gets an entry, and a function that takes the entry of another key away. None if it is no quantized tensor."""


def format_of(config: Mapping[str, Any], where: str) -> Format | None:
    """`config` is a config as a dict. Refuses a format that cannot be read."""
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not settings:
        return None
    method = str(settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else "an unnamed format"))
    if method == "mxfp4":
        return Format("MXFP4", QuantFormat("mxfp4", 0, 0, True, 32, "float8_e8m0fnu"), _join_mxfp4)
    if method == "fp8":
        block = settings.get("weight_block_size")
        if isinstance(block, list | tuple) and len(block) == 2 and all(type(n) is int and n > 0 for n in block):
            return Format("block FP8", QuantFormat("fp8", 0, 0, block=block[1]), partial(_join_fp8, *block))
        method = "FP8 without weight_block_size"
    if method == "compressed-tensors":
        schemes = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
        kinds = {
            (it.get("type"), it.get("num_bits"), it.get("symmetric", True), it.get("group_size")) for it in schemes
        }
        is_plain = settings.get("format") == "pack-quantized" and not settings.get("transform_config")
        if is_plain and len(kinds) == 1 and (kind := next(iter(kinds)))[:3] == ("int", 4, True):
            group = max(0, kind[3] or 0)
            return Format(
                "INT4", QuantFormat("int4", 0, 0, False, group or 2**31, "bfloat16"), partial(_join_int4, group)
            )
        names = sorted({f"{'a' * (not it[2])}symmetric {it[0]}{it[1]}" for it in kinds})
        method += f" ({', '.join([str(settings.get('format')), *names])})"
    raise ModelError(
        f"{where} is quantized with {method}. Sennit reads MXFP4, block FP8 and compressed-tensors' symmetric INT4. "
        "Use such an edition of the model, or its bf16 one."
    )


def dequantized(entries: Sequence[Entry], quant_format: Format) -> list[Entry]:
    left = {entry.key: entry for entry in entries}
    joined = []

    def take(owner: Entry, key: str, shape: Sequence[int]) -> Entry:
        if key not in left:
            raise ModelError(
                f"{owner.file} holds {owner.key} in {quant_format.name}, but not its {key}. Download it again."
            )
        if left[key].shape != tuple(shape):
            raise ModelError(
                f"{left[key].file} gives {key} the shape {list(left[key].shape)}, but {owner.key} and the config need "
                f"{list(shape)}. Use the config that was saved with these weights."
            )
        return left.pop(key)

    for entry in entries:
        if entry.key in left and (quantized := quant_format.join(entry, partial(take, entry))):
            del left[entry.key]
            joined.append(quantized)
    if ordered := next((key for key in left if key.endswith(".weight_g_idx")), None):
        raise ModelError(f"{left[ordered].file} has {ordered}, and groups in activation order cannot be read.")
    return [*joined, *(entry for key, entry in left.items() if not FOR_ACTIVATIONS.search(key))]


def _require_scale_type(scales: Entry, also: str = "") -> None:
    if not (TYPES[scales.dtype].is_floating_point or scales.dtype == also):
        raise ModelError(
            f"{scales.file} stores {scales.key} as {scales.dtype}, which is no type for a scale. "
            "Use the model's bf16 edition."
        )


def _join_mxfp4(blocks: Entry, take: Callable[..., Entry]) -> Quantized | None:
    """Blocks are [experts, out, in / 32, 16], each scaled by a power of two. The model's stack is transposed."""
    if not blocks.key.endswith("_blocks") or blocks.dtype != "U8" or len(blocks.shape) != 4:
        return None
    key = blocks.key.removesuffix("_blocks")
    (experts, outputs, groups, width) = blocks.shape
    scales = take(f"{key}_scales", blocks.shape[:3])

    def read_parts(rows: range) -> tuple[Tensor, Tensor]:
        return blocks.read(rows).flatten(2), scales.read(rows).view(torch.float8_e8m0fnu)

    quant_format = QuantFormat("mxfp4", outputs, 2 * groups * width, True, 2 * width, "float8_e8m0fnu")
    return Quantized(blocks.file, key, (experts, quant_format.columns, outputs), "BF16", 0, quant_format, read_parts)


def _join_fp8(height: int, width: int, values: Entry, take: Callable[..., Entry]) -> Quantized | None:
    """The block's size is the config's: a last, partial block means that the scales' shape does not tell it."""
    if values.dtype != "F8_E4M3" or len(values.shape) < 2:
        return None
    *experts, outputs, inputs = values.shape
    scales = take(f"{values.key}_scale_inv", (*experts, -(-outputs // height), -(-inputs // width)))
    _require_scale_type(scales, also="U8")

    def read_parts(rows: range) -> tuple[Tensor, Tensor]:
        """Each row gets its blocks' scales, so that matrices can be joined where a block is partial."""
        by_block, mine = (scales.read(rows), range(outputs)) if experts else (scales.read(), rows)
        # A scale that is stored as a byte is an exponent.
        by_block = by_block.view(torch.float8_e8m0fnu) if by_block.dtype == torch.uint8 else by_block
        by_row = by_block.float()[..., torch.arange(mine.start, mine.stop) // height, :]
        return values.read(rows).view(torch.uint8), by_row

    quant_format = QuantFormat("fp8", outputs, inputs, block=width)
    return Quantized(values.file, values.key, values.shape, "BF16", 0, quant_format, read_parts)


def _join_int4(group: int, words: Entry, take: Callable[..., Entry]) -> Quantized | None:
    """Eight values, each plus 8, in an int32. A `group` of 0 means one scale for each row."""
    if not words.key.endswith(".weight_packed") or words.dtype != "I32" or len(words.shape) != 2:
        return None
    key = words.key.removesuffix("_packed")
    outputs, inputs = take(f"{key}_shape", (2,)).read().tolist()
    if words.shape != (outputs, -(-inputs // 8)):
        raise ModelError(f"{words.file}: {words.key} does not hold the {outputs} x {inputs} values of {key}_shape.")
    length = group or inputs
    scales = take(f"{key}_scale", (outputs, -(-inputs // length)))
    _require_scale_type(scales)

    def read_parts(rows: range) -> tuple[Tensor, Tensor]:
        return words.read(rows).view(torch.uint8)[:, : -(-inputs // 2)], scales.read(rows)

    quant_format = QuantFormat("int4", outputs, inputs, False, length, str(TYPES[scales.dtype]).removeprefix("torch."))
    return Quantized(words.file, key, (outputs, inputs), "BF16", 0, quant_format, read_parts)
