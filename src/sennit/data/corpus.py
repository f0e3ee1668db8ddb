"""Serves batches from prepared tokens."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from sennit.data.tokens import ID, LEARNED, STARTS

TOKENS, BOUNDS, RECORD = "tokens.bin", "bounds.bin", "record.json"


def shuffled(place: int, count: int, key: str) -> int:
    """The number at `place` in a shuffle of `range(count)`, with no table: a Feistel network, run until it fits."""
    half = max(2, -(-count.bit_length() // 2))
    mask = (1 << half) - 1
    while True:
        left, right = place >> half, place & mask
        for turn in range(6):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise)) & mask
        if (place := left << half | right) < count:
            return place


class Corpus:
    def __init__(self, folder: Path, name: str, seed: int) -> None:
        record = json.loads((folder / RECORD).read_text())
        self.summary: str = f"{name}: {record['summary']}"
        self.fingerprint: str = record["fingerprint"]
        """Equal for the same tokens in the same sequences."""
        self.sequences: int = record["sequences"]
        """In one epoch. The held-out ones are stored after these."""
        self._restarts_positions, self._seed = record["restarts_positions"], seed
        self._tokens = np.memmap(folder / TOKENS, np.uint32, "r", shape=record["tokens"])
        self._bounds = np.memmap(folder / BOUNDS, np.int64, "r", shape=record["all_sequences"] + 1)

    def batch(self, start: int, rows: int) -> dict[str, torch.Tensor]:
        """The sequences from place `start` of an endless stream, in which each epoch has its own order."""
        places = (divmod(place, self.sequences) for place in range(start, start + rows))
        return self._stack(shuffled(place, self.sequences, f"{self._seed} {epoch}") for epoch, place in places)

    def held_out_batches(self, rows: int) -> Iterator[dict[str, torch.Tensor]]:
        held_out = range(self.sequences, len(self._bounds) - 1)
        return (self._stack(held_out[start : start + rows]) for start in range(0, len(held_out), rows))

    def _stack(self, numbers: Iterable[int]) -> dict[str, torch.Tensor]:
        rows = [self._tokens[self._bounds[number] : self._bounds[number + 1]] for number in numbers]
        columns = torch.arange(max(2, *map(len, rows)))
        marked = torch.from_numpy(np.stack([np.pad(row, (0, len(columns) - len(row))) for row in rows])).long()
        is_real = columns < torch.tensor([len(row) for row in rows])[:, None]  # [rows, length]
        ids = marked & ID
        batch = {"input_ids": ids, "labels": ids.masked_fill(((marked & LEARNED) == 0) | (columns == 0), -100)}
        if not self._restarts_positions:
            return batch | {"attention_mask": is_real.long()}
        # transformers keeps documents apart where the positions restart, but only if it gets no attention_mask.
        document_starts = (columns * ((marked & STARTS) != 0)).cummax(dim=1).values
        return batch | {"position_ids": columns - document_starts, "real_tokens": is_real}
