"""An embedding that stays sharded: a rank fetches the rows of its tokens, and sends back only those rows' gradients.

FSDP would gather the whole table and reduce a gradient that is nearly all zeros. The exchange needs its sizes on the
host, so it serves only the CPU: a GPU would have to be waited for.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.core.collectives import all_to_all
from sennit.core.layout import even_lengths, even_share
from sennit.core.weights import Weight
from sennit.core.world import Group
from sennit.model.patches import Patch, replace_forward


def shard_lookups(weights: Sequence[Weight], paths: Collection[str], group: Group) -> None:
    """`paths` are of the embeddings that `ZeroPlan` has chosen for this."""
    for weight in weights:
        if weight.name.removesuffix(".weight") in paths and weight.region.shape != weight.shape:
            embedding, _ = weight.slots[0]
            replace_forward(embedding, Patch.SHARDING, partial(_look_up, embedding, group))


def _look_up(embedding: Any, group: Group, input: Tensor) -> Tensor:
    """Takes the place of `nn.Embedding.forward`. `embedding.weight` has this rank's even share of the rows."""
    total = embedding.num_embeddings
    padding = embedding.padding_idx
    mine = even_share(total, group.size, group.index)
    ends = torch.tensor(even_lengths(total, group.size)).cumsum(0)
    wanted, places = input.unique(return_inverse=True)  # Sorted, and so in the order of their owners.
    # An id outside the table goes to the first or the last rank, whose lookup then fails.
    counts = group.all_gather(torch.bincount(torch.bucketize(wanted, ends[:-1], right=True), minlength=group.size))
    asking = counts[group.index].tolist()
    asked = counts[:, group.index].tolist()
    theirs = all_to_all(group, wanted.long(), asking, asked)
    rows = F.embedding(theirs - mine.start, embedding.weight, padding - mine.start if padding in mine else None)
    return F.embedding(places, all_to_all(group, rows, asked, asking))
