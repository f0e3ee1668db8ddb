"""Packed batches, and the unmodified model run on each of their documents alone."""

import torch
import torch.nn.functional as F

import reference
from harness import on_ranks
from parity import train_engine


def packed_batch(*rows, seed=0):
    """Each row is its documents' lengths. Shorter rows end in padding."""
    length = max(map(sum, rows))
    ids = torch.randint(3, 60, (len(rows), length), generator=torch.Generator().manual_seed(seed))
    padded = [(*row[:-1], row[-1] + length - sum(row)) for row in rows]
    positions = torch.stack([torch.cat([torch.arange(each) for each in row]) for row in padded])
    is_real = torch.arange(length) < torch.tensor([sum(row) for row in rows])[:, None]
    labels = ids.masked_fill((positions == 0) | ~is_real, -100)
    return {"input_ids": ids, "position_ids": positions, "real_tokens": is_real, "labels": labels}


def packed_batches():
    return [packed_batch((7, 1, 11), (19,), (3, 3, 3, 6), seed=1), packed_batch((2, 8), seed=2)]


def each_alone(model, batch):
    total, count = 0.0, (batch["labels"] != -100).sum()
    for ids, positions, is_real in zip(batch["input_ids"], batch["position_ids"], batch["real_tokens"], strict=True):
        for document in ids[is_real].tensor_split((positions == 0).nonzero().flatten()[1:]):
            logits = model(input_ids=document[None], use_cache=False).logits[0, :-1]
            loss = F.cross_entropy(logits.float(), document[1:], reduction="sum") / count
            loss.backward()
            total += loss.item()
    return total, 0.0


def assert_documents_equal(make_model, ranks, batches=None, **options):
    batches, model = batches or packed_batches(), make_model()
    got = on_ranks(train_engine, ranks, make_model, batches, {"balance": "none", "clip": 0.5} | options)[0]
    reference.assert_equal_steps(got, reference.train(model, reference.sgd(model), batches, 0.5, run=each_alone))
