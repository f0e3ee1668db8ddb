"""Keeps a multi-token-prediction layer consistent with the model that was trained.

transformers does not build that layer, so an export carries its tensors over from the source. But DeepSeek's and GLM's
files give it copies of the embedding and the head. Those must follow the trained ones, and any added tokens.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sennit.core.weights import Weight
from sennit.files.entries import Entry
from sennit.files.form import FileForm
from sennit.files.gather import Piece

SAMPLED_ROWS = 64
"""At each end of a table. If they are equal in both, the one is a copy of the other."""


class Follower(NamedTuple):
    entry: Entry
    is_copy: bool
    """If not, it keeps its own values, and only gets the rows of added tokens."""


class TableCopies:
    def __init__(self, form: FileForm, weights: Sequence[Weight]) -> None:
        self._followers: dict[Weight, list[Follower]] = {}
        self.others = list(form.carried)
        """The carried tensors that stay as they are."""
        tables = _tables_in_source(form, weights) if form.carried else {}
        for entry in form.carried:
            alike = [table for table, stored in tables.items() if stored.shape == entry.shape]
            # The head comes last. Where the source has the same values in both, only the name can tell.
            alike = alike[::-1] if "head" in entry.key else alike
            copied = [table for table in alike if _has_same_values(entry, tables[table])]
            if copied or (alike and alike[0].shape != entry.shape):
                self._followers.setdefault((copied or alike)[0], []).append(Follower(entry, bool(copied)))
                self.others.remove(entry)

    def tensors(self, values: Mapping[Piece, Tensor]) -> dict[str, Tensor]:
        """The followers of those tables that are among `values`."""
        tensors = {}
        for piece, table in values.items():
            for entry, is_copy in self._followers.get(piece.weight, ()):
                own = table[:0] if is_copy else entry.read()[: len(table)].to(table.dtype)
                tensors[entry.key] = torch.cat([own, table[len(own) :]])
        return tensors


def _tables_in_source(form: FileForm, weights: Sequence[Weight]) -> dict[Weight, Entry]:
    """The embedding, then the head."""
    model = form.skeleton
    paths = {module: path for path, module in model.named_modules()}
    by_name = {name: weight for weight in weights for name in weight.names}
    tables: dict[Weight, Entry] = {}
    for module in filter(None, (model.get_input_embeddings(), model.get_output_embeddings())):
        weight = by_name.get(f"{paths[module]}.weight")
        # A tied head has no tensor of its own.
        if weight is not None and (entry := form.entry_of(weight) or next(iter(tables.values()), None)):
            tables[weight] = entry
    return tables


def _has_same_values(one: Entry, other: Entry) -> bool:
    rows = range(one.shape[0])
    samples = rows[:SAMPLED_ROWS], rows[-SAMPLED_ROWS:]
    return all(torch.equal(one.read(sample).float(), other.read(sample).float()) for sample in samples)
