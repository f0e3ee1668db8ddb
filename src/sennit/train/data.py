"""Turns a text into the batches of a run."""

import math
from typing import Any

import numpy as np
import torch

from sennit.errors import DataError


def tokenize(text: str, tokenizer: Any, vocabulary: int) -> torch.Tensor:
    """The text's token ids, closed by the end-of-text token if there is one."""
    ids = tokenizer(text, verbose=False)["input_ids"]
    if not ids:
        raise DataError("The model's tokenizer finds no tokens in the data. Check that it suits this text.")
    if tokenizer.eos_token_id not in (None, ids[-1]):
        ids.append(tokenizer.eos_token_id)
    if (largest := max(ids)) >= vocabulary:
        raise DataError(
            f"The data has token id {largest} ({tokenizer.decode([largest])!r}), past the model's vocabulary of "
            f"{vocabulary}. Use the tokenizer that belongs to the model, or resize the model's embeddings."
        )
    return torch.tensor(ids)


class PackedBatches:
    """Full sequences cut from one stream of tokens, in a new seeded order each epoch.

    A batch depends on the step's number alone, so every rank and every layout sees the same one.
    """

    def __init__(self, tokens: torch.Tensor, rows: int, seq_len: int, seed: int) -> None:
        self.tokens = tokens
        self.rows = rows
        self.seq_len = seq_len
        self.seed = seed
        self.sequences = math.ceil(len(tokens) / seq_len)
        self._epoch = -1
        self._order = np.arange(0)

    def batch(self, index: int) -> dict[str, torch.Tensor]:
        chosen = torch.tensor([self._sequence(index * self.rows + row) for row in range(self.rows)])
        positions = chosen[:, None] * self.seq_len + torch.arange(self.seq_len)  # [rows, seq_len]
        # The last sequence runs on into the start of the text, so nothing is dropped or padded.
        input_ids = self.tokens[positions % len(self.tokens)]
        return {"input_ids": input_ids, "labels": input_ids.clone()}

    def _sequence(self, place: int) -> int:
        epoch, offset = divmod(place, self.sequences)
        if epoch != self._epoch:
            self._epoch, self._order = epoch, np.random.default_rng([self.seed, epoch]).permutation(self.sequences)
        return int(self._order[offset])
