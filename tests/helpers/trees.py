"""Batches whose rows or documents start alike."""

import random

import torch
from torch.nn.utils.rnn import pad_sequence


def drawn_documents(seed, count=8, longest=40):
    """Each starts as an earlier one does, and some add nothing to that. With each comes its first label's place."""
    chance = random.Random(seed)
    documents = [[chance.randrange(3, 60) for _ in range(longest)]]
    while len(documents) < count:
        earlier = chance.choice(documents)
        common = earlier[: chance.choice([len(earlier), chance.randint(min(20, len(earlier)), len(earlier))])]
        added = chance.choice([0, chance.randint(0, longest - len(common))])
        documents.append(common + [chance.randrange(3, 60) for _ in range(added)])
    return [(torch.tensor(each), chance.randrange(1, len(each))) for each in documents]


def _labels(ids, first):
    return ids.masked_fill(torch.arange(len(ids)) < first, -100)


def tree_batch(seed, rows=8):
    documents = drawn_documents(seed, rows)
    return {
        "input_ids": pad_sequence([ids for ids, _ in documents], True),
        "attention_mask": pad_sequence([torch.ones_like(ids) for ids, _ in documents], True),
        "labels": pad_sequence([_labels(*each) for each in documents], True, -100),
    }


def packed_tree_batch(seed, rows=2):
    """Four documents in each row, with labels on all but their first tokens."""
    documents = [ids for ids, _ in drawn_documents(seed, 4 * rows)]

    def part(of, fill):
        return pad_sequence([torch.cat([of(each) for each in documents[row::rows]]) for row in range(rows)], True, fill)

    is_real = part(torch.ones_like, 0).bool()
    columns = torch.arange(is_real.shape[1])
    starts = (columns * (part(lambda ids: torch.arange(len(ids)), 1) == 0)).cummax(1).values
    labels = part(lambda ids: _labels(ids, 1), -100)
    return {
        "input_ids": part(torch.clone, 0),
        "position_ids": columns - starts,
        "real_tokens": is_real,
        "labels": labels,
    }
