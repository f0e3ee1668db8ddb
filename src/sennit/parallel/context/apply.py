"""Context parallelism: the ranks of a group share out each row's tokens.

Most modules treat each token alone, and need nothing. Around attention the ranks trade tokens for heads by all-to-all,
so that each has whole rows of a few heads, as in DeepSpeed-Ulysses. Cutting the rows, and the attention itself, are
those of packed rows, in `model/documents/`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from sennit.core.collectives import Peers, all_to_all
from sennit.core.layout import even_share


@dataclass(frozen=True)
class ContextParallel:
    """A `RowSharing`."""

    peers: Peers

    def to_whole_rows(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        """From [rows, held tokens, all heads, width] to [rows, all tokens, held heads, width], in one all-to-all."""
        ranks = self.peers.size
        me = self.peers.index
        heads = query.shape[2]
        group = heads // key.shape[2]  # Query heads for each key-value head.
        leaving = []
        for rank in range(ranks):
            theirs = even_share(heads, ranks, rank)
            key_heads = slice(theirs.start // group, -(-theirs.stop // group)) if theirs else slice(0)
            leaving.append([query[:, :, theirs.start : theirs.stop], key[:, :, key_heads], value[:, :, key_heads]])
        sizes = [[part.numel() for part in parts] for parts in leaving]
        message = torch.cat([part.flatten() for parts in leaving for part in parts])
        arrived = all_to_all(self.peers, message, list(map(sum, sizes)), [sum(sizes[me])] * ranks)
        columns = arrived.view(ranks, sum(sizes[me])).split(sizes[me], dim=1)
        query, key, value = (
            each.reshape(ranks, *like.shape).transpose(0, 1).flatten(1, 2)
            for each, like in zip(columns, leaving[me], strict=True)
        )
        mine = even_share(heads, ranks, me)
        if key.shape[2] > 1 and (mine.start % group or mine.stop % group):
            # The share cuts through a group, so its query heads do not divide evenly among its key heads.
            owners = torch.arange(mine.start, mine.stop, device=key.device) // group - mine.start // group
            key = key.index_select(2, owners)
            value = value.index_select(2, owners)
        return [query, key, value]

    def to_own_tokens(self, output: Tensor, heads: int) -> Tensor:
        ranks = self.peers.size
        _, tokens, held_heads, _ = output.shape
        message = output.unflatten(1, (ranks, tokens // ranks)).permute(1, 3, 0, 2, 4).flatten(0, 1)
        heads_by_rank = [len(even_share(heads, ranks, rank)) for rank in range(ranks)]
        arrived = all_to_all(self.peers, message, [held_heads] * ranks, heads_by_rank)  # [heads, rows, tokens, width]
        return arrived.permute(1, 2, 0, 3).contiguous()
