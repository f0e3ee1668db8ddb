"""A vocabulary-parallel embedding and head: each TP rank holds one vocabulary shard."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sennit.core.collectives import copy_to, gather_from, reduce_from
from sennit.core.world import Group
from sennit.kernels.cross_entropy.softmax import LogitTransform, Softmax
from sennit.kernels.cross_entropy.summed import VocabShard, summed_cross_entropy
from sennit.kernels.table import Kernel
from sennit.model.patches import Forward, Patch, around_forward


@dataclass(frozen=True)
class VocabParallel:
    """A vocabulary of `total` tokens, sharded evenly over a group. Inputs and results are the same on all its ranks."""

    total: int
    group: Group
    kernel: Kernel | None = field(default=None, compare=False)
    """For a head's softmax."""

    def run_of(self, index: int) -> range:
        return range(self.total * index // self.group.size, self.total * (index + 1) // self.group.size)

    @property
    def vocab_shard(self) -> VocabShard:
        softmax = self.kernel.implementation if self.kernel else Softmax
        return VocabShard(self.run_of(self.group.index), self.total, self.group.all_gather, softmax)

    def embed(self, ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        held = self.vocab_shard.held
        rows, elsewhere = self.vocab_shard.locate(ids)
        padding = padding_idx % self.total - held.start if padding_idx is not None else -1
        vectors = F.embedding(rows, weight, padding if 0 <= padding < len(held) else None)
        return reduce_from(self.group, vectors.masked_fill(elsewhere[..., None], 0))

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.group.size == 1:
            return F.linear(hidden, weight, bias)
        lengths = [len(self.run_of(index)) for index in range(self.group.size)]
        return gather_from(self.group, F.linear(copy_to(self.group, hidden), weight, bias), -1, lengths)

    def summed_loss(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        ignore_index: int,
        transform: LogitTransform,
    ) -> Tensor:
        hidden = copy_to(self.group, hidden)
        return summed_cross_entropy(hidden, weight, bias, labels, ignore_index, transform, self.vocab_shard)


def split_lookups(embedding: nn.Embedding, split: VocabParallel) -> None:
    """Keeps the module's own forward, which may scale or add to the vectors, and changes only the lookup in it."""

    def forward(own_forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with _Lookups(embedding.weight, split):
            return own_forward(*args, **kwargs)

    around_forward(embedding, Patch.SHARDING, forward)


class _Lookups(TorchFunctionMode):
    def __init__(self, weight: Tensor, split: VocabParallel) -> None:
        super().__init__()
        self._weight = weight
        self._split = split

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding and args[1] is self._weight:
            return self._split.embed(args[0], self._weight, kwargs["padding_idx"])
        return func(*args, **kwargs or {})
