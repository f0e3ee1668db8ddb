"""An embedding and a head of which each rank of a group holds some of the words."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sennit.kernels.loss import Squash, Words, summed_cross_entropy
from sennit.world import Group


@dataclass(frozen=True)
class Split:
    """A vocabulary of `total` words, in even runs over a group. Inputs and results are the same on all its ranks."""

    total: int
    group: Group

    def run_of(self, index: int) -> range:
        return range(self.total * index // self.group.size, self.total * (index + 1) // self.group.size)

    @property
    def words(self) -> Words:
        return Words(self.run_of(self.group.index), self.total, self.group.stack)

    def embed(self, ids: Tensor, weight: Tensor, padding_idx: int | None) -> Tensor:
        held = self.words.held
        rows, elsewhere = self.words.locate(ids)
        padding = padding_idx % self.total - held.start if padding_idx is not None else -1
        vectors = F.embedding(rows, weight, padding if 0 <= padding < len(held) else None)
        return _SumInForward.apply(vectors.masked_fill(elsewhere[..., None], 0), self.group)

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.group.size == 1:
            return F.linear(hidden, weight, bias)
        return _Join.apply(F.linear(_SumInBackward.apply(hidden, self.group), weight, bias), self)

    def summed_loss(
        self, hidden: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, ignore_index: int, squash: Squash
    ) -> Tensor:
        if self.group.size > 1:
            hidden = _SumInBackward.apply(hidden, self.group)
        return summed_cross_entropy(hidden, weight, bias, labels, ignore_index, squash, self.words)


def split_lookups(embedding: nn.Embedding, split: Split) -> None:
    """Keeps the module's own forward, which may scale or add to the vectors, and changes only the lookup in it."""
    own_forward = embedding.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        with _Lookups(embedding.weight, split):
            return own_forward(*args, **kwargs)

    vars(embedding)["forward"] = forward


class _Lookups(TorchFunctionMode):
    def __init__(self, weight: Tensor, split: Split) -> None:
        super().__init__()
        self._weight, self._split = weight, split

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.embedding and args[1] is self._weight:
            return self._split.embed(args[0], self._weight, kwargs["padding_idx"])
        return func(*args, **kwargs or {})


class _SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, group: Group) -> Tensor:
        return group.sum_(share.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return whole.view_as(whole)

    @staticmethod
    def backward(ctx: Any, share: Tensor) -> tuple[Tensor, None]:
        return ctx.group.sum_(share.clone(memory_format=torch.contiguous_format)), None


class _Join(torch.autograd.Function):
    """[..., held words] to [..., all words]."""

    @staticmethod
    def forward(ctx: Any, part: Tensor, split: Split) -> Tensor:
        ctx.held = split.words.held
        lengths = [len(split.run_of(index)) for index in range(split.group.size)]
        parts = split.group.stack(F.pad(part, (0, max(lengths) - part.shape[-1])))
        return torch.cat([padded[..., :length] for padded, length in zip(parts, lengths, strict=True)], dim=-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient[..., ctx.held.start : ctx.held.stop], None
