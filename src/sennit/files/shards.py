"""Divides an export into files that are small enough for one rank's memory, and the same in every layout."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from sennit.files.entries import TYPES, Entry
from sennit.files.form import FileForm
from sennit.files.gather import Piece

SHARD_BYTES = 2 << 30
Shard = list[Piece]
"""What goes into one file."""
Shapes = dict[str, torch.Size]


def plan_shards(
    form: FileForm, weights: Sequence[Piece], carried: Sequence[Entry] = ()
) -> tuple[dict[str, Shard], dict[str, list[Entry]]]:
    """By the file's name: a file for each layer, or several for a large one. Then those of the carried tensors."""
    layers: dict[str, Shard] = {}
    for piece in weights:
        numbered = re.match(r".*?(^|\.)\d+\.", piece.weight.name)
        layers.setdefault(numbered[0] if numbered else piece.weight.name.rpartition(".")[0], []).append(piece)
    shards: list[Any] = [shard for layer in layers.values() for shard in _divide(form, layer)]
    own = len(shards)
    size = SHARD_BYTES
    for entry in carried:
        nbytes = math.prod(entry.shape) * TYPES[entry.dtype].itemsize
        if (size := size + nbytes) > SHARD_BYTES or len(shards) == own:
            shards.append([])
            size = nbytes
        shards[-1].append(entry)
    named = [(f"model-{n:05}-of-{len(shards):05}.safetensors", shard) for n, shard in enumerate(shards, 1)]
    return dict(named[:own]), dict(named[own:])


def in_file_form(form: FileForm, values: Mapping[Piece, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Named and stacked as the source's files are."""
    wholes = {piece: value for piece, value in values.items() if piece.rows is None}
    tensors = _convert(form, wholes)
    for piece, value in values.items():
        if piece.rows is not None:
            tensors |= {_renumber(name, piece.rows.start): it for name, it in _convert(form, {piece: value}).items()}
    return tensors


def _convert(form: FileForm, values: Mapping[Piece, torch.Tensor]) -> dict[str, torch.Tensor]:
    return form.tensors({piece.weight: value for piece, value in values.items()})


def _renumber(name: str, first: int) -> str:
    """transformers numbers the experts that it is given from zero."""
    return re.sub(r"^(.*\.)(\d+)(?=\.|$)", lambda found: f"{found[1]}{int(found[2]) + first}", name)


def _divide(form: FileForm, layer: Shard) -> list[Shard]:
    if _nbytes(layer) <= SHARD_BYTES:
        return [layer]
    # Some families' files join several weights in one tensor. Those weights do not convert alone, and stay together.
    expected = shapes_in_file(form, layer)
    alone = {piece: shapes_in_file(form, [piece]) for piece in layer}
    uses = Counter(name for shapes in alone.values() for name in shapes)
    separate = {
        piece: shapes
        for piece, shapes in alone.items()
        if shapes and all(uses[name] == 1 and expected.get(name) == shape for name, shape in shapes.items())
    }
    shards = [[piece for piece in layer if piece not in separate]]
    for piece in (each for whole, shapes in separate.items() for each in _cut_stack(form, whole, shapes)):
        if shards[-1] and _nbytes([*shards[-1], piece]) > SHARD_BYTES:
            shards.append([])
        shards[-1].append(piece)
    return shards


def _cut_stack(form: FileForm, whole: Piece, shapes: Shapes) -> Iterator[Piece]:
    """Into runs of experts, if the files store those one by one. A tensor of the files cannot be cut."""
    if whole.nbytes > SHARD_BYTES and len(whole.weight.shape) == 3:
        experts = range(whole.weight.shape[0])
        first = whole._replace(rows=range(1))
        one = shapes_in_file(form, [first])
        if shapes == {_renumber(name, expert): shape for expert in experts for name, shape in one.items()}:
            # A power of two, so that a run is more often all one rank's.
            length = 1 << max(0, (SHARD_BYTES // first.nbytes).bit_length() - 1)
            yield from (whole._replace(rows=experts[start : start + length]) for start in experts[::length])
            return
    yield whole


def shapes_in_file(form: FileForm, pieces: Shard) -> Shapes:
    """Empty if the pieces cannot be converted without others."""
    try:
        made = _convert(form, {piece: torch.empty(piece.region.shape, device="meta") for piece in pieces})
    except Exception:  # Each of transformers' conversions fails in its own way.
        return {}
    return {name: tensor.shape for name, tensor in made.items()}


def _nbytes(shard: Shard) -> int:
    return sum(piece.nbytes for piece in shard)
