"""Batches whose rows start alike, as post-training has them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch

from sennit.losses.preference import PreferenceLoss, count_pairs

PROMPT, ANSWER = 192, 64
TURNS, QUESTION, REASONING, REPLY = 16, 64, 32, 32


def groups(size: int, rows: int, ranks: int, vocabulary: int) -> dict:
    """So many rows for each rank, in groups of `size` with one prompt."""
    ids = torch.randint(1, vocabulary, (rows * ranks // size, size, PROMPT + ANSWER), generator=torch.manual_seed(0))
    ids[:, :, :PROMPT] = ids[:, :1, :PROMPT]
    ids = ids.flatten(0, 1)
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < PROMPT, -100)
    return {"input_ids": ids, "labels": labels, "reference_log_probs": torch.full((len(ids),), -9.0 * ANSWER)}


def chats(ranks: int, vocabulary: int) -> dict:
    """One for each rank. As under Qwen3's template, each answer has a document, with no earlier reasoning in it."""
    shape = ranks, TURNS, QUESTION + REASONING + REPLY
    turns = torch.randint(1, vocabulary, shape, generator=torch.manual_seed(0))
    history = torch.cat([turns[..., :QUESTION], turns[..., -REPLY:]], dim=2)
    documents = [torch.cat([history[:, :turn].flatten(1), turns[:, turn]], dim=1) for turn in range(TURNS)]
    ids = torch.cat(documents, dim=1)
    positions = torch.cat([torch.arange(each.shape[1]) for each in documents])
    is_answer = torch.cat([torch.arange(each.shape[1]).flip(0) < REASONING + REPLY for each in documents])
    return {"input_ids": ids, "position_ids": positions.repeat(ranks, 1), "labels": ids.masked_fill(~is_answer, -100)}


class Job(NamedTuple):
    batch: Callable[[int, int], dict]
    """Takes the number of ranks, and the vocabulary's size."""
    target: float
    keywords: dict = {}


DPO = {"token_loss_fn": PreferenceLoss(), "count_fn": count_pairs, "rows_together": 2}
JOBS = {
    "pairs": Job(partial(groups, 2, 8), 1.4, DPO),
    "groups": Job(partial(groups, 8, 8), 2.3),
    "chats": Job(chats, 3.5),
    "nothing": Job(partial(groups, 1, 8), 0.98),
}
