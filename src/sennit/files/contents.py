"""What an export is made from, wherever the values lie: on ranks, in a checkpoint, or in other files."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from sennit.core.weights import Weight
from sennit.files.gather import Fetch, Piece
from sennit.files.source import Source
from sennit.model.fake_quant import update_factors
from sennit.model.lora.adapter import Adapter
from sennit.model.lora.layers import factor_names


class Contents(NamedTuple):
    skeleton: Any
    """The unmodified model without values."""
    weights: Sequence[Weight]
    fetch: Fetch
    adapter: Adapter | None = None
    owners: Callable[[Piece], Counter[int]] = lambda _: Counter()
    """How many of a piece's elements each rank owns."""
    source: Source | None = None
    """What the model was opened from."""

    @property
    def qat(self) -> str | None:
        return next((weight.fake_quant.option for weight in self.weights if weight.fake_quant), None)


def as_trained(contents: Contents) -> Contents:
    """The plain model that passes saw: any adapter merged, and with `qat` rounded."""
    if contents.adapter is not None:
        return _merged(contents, contents.adapter)

    def fetch(piece: Piece, rank: int) -> torch.Tensor | None:
        return _fetch_plain(contents, piece, rank)

    return contents._replace(fetch=fetch)


def _fetch_plain(contents: Contents, piece: Piece, rank: int) -> torch.Tensor | None:
    fake_quant = piece.weight.fake_quant
    if fake_quant is None:
        return contents.fetch(piece, rank)
    value = contents.fetch(piece._replace(dtype=getattr(torch, fake_quant.dtype)), rank)
    return None if value is None else fake_quant(value).to(piece.dtype)


def _merged(contents: Contents, adapter: Adapter) -> Contents:
    """An updated weight is no longer tied to any other."""
    by_name = {weight.name: weight for weight in contents.weights}
    factors = {factor for name in adapter.updates for factor in factor_names(name)}
    originals: dict[Weight, Weight] = {}
    for weight in (weight for weight in contents.weights if weight.name not in factors):
        updated = [[name] for name in weight.names if name in adapter.updates]
        groups = list(filter(None, [[name for name in weight.names if [name] not in updated], *updated]))
        originals |= {replace(weight, names=names) if groups[1:] else weight: weight for names in groups}

    def as_stored(piece: Piece) -> Piece:
        return Piece(originals[piece.weight], piece.dtype, piece.rows)

    def fetch_merged(piece: Piece, rank: int) -> torch.Tensor | None:
        if (name := piece.weight.name) not in adapter.updates:
            return _fetch_plain(contents, as_stored(piece), rank)
        # The sum is rounded once. A stack's factors have a row for each expert, as the stack has.
        terms = originals[piece.weight], *(by_name[each] for each in factor_names(name))
        fake_quant = piece.weight.fake_quant
        dtype = getattr(torch, fake_quant.dtype) if fake_quant else torch.float32
        base, a, b = (contents.fetch(Piece(weight, dtype, piece.rows), rank) for weight in terms)
        if base is None or a is None or b is None:
            return None
        scale, transposed = adapter.updates[name]
        if fake_quant:
            return fake_quant(base, *update_factors(a, b, scale, transposed)).to(piece.dtype)
        return base.add_((a.mT @ b.mT if transposed else b @ a).mul_(scale)).to(piece.dtype)

    return contents._replace(
        weights=list(originals),
        fetch=fetch_merged,
        adapter=None,
        owners=lambda piece: contents.owners(as_stored(piece)),
    )
