"""A head's matmul and its cross-entropy as one function, which holds the logits of only a few tokens at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sennit.core.torch_private import backward_keeps_graph
from sennit.kernels.cross_entropy.softmax import LogitTransform, Softmax
from sennit.kernels.matmul import add_matmul, matmul

SLAB = 8192
"""Rows of a low-precision weight gradient that exist at once, before they are added in fp32."""


@dataclass(frozen=True)
class VocabShard:
    """The part of a vocabulary that a weight has rows for."""

    held: range
    total: int
    all_gather: Callable[[Tensor], Tensor] = lambda tensor: tensor[None]
    """Gives a tensor as the holder of each part has it: [parts, *shape]."""
    softmax: type[Softmax] = Softmax
    """The kernels that work on this part's logits."""

    def chunks(self, tokens: int, width: int) -> list[slice]:
        length = chunk_length(self.total, width) * self.softmax.chunk_factor
        return [slice(start, start + length) for start in range(0, tokens, length)]

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each id's row, and whether another part has it. An id that no part has stays out of range, and so fails."""
        elsewhere = ((ids >= 0) & (ids < self.held.start)) | ((ids >= self.held.stop) & (ids < self.total))
        return (ids - self.held.start).masked_fill(elsewhere, 0), elsewhere


def summed_cross_entropy(
    hidden: Tensor,  # [tokens, hidden]
    weight: Tensor,  # [held vocabulary, hidden]
    bias: Tensor | None,  # [held vocabulary]
    labels: Tensor,  # [tokens]
    ignore_index: int,
    transform: LogitTransform,
    vocab_shard: VocabShard,
) -> Tensor:
    """The whole vocabulary's loss, in fp32. The gradient of `hidden` is only the held vocabulary's share."""
    counted = labels != ignore_index
    return FusedLoss.apply(hidden, weight, bias, labels, counted, transform, vocab_shard, torch.is_grad_enabled())


def labelled_rows(labels: Tensor, ignore_index: int, at_most: int | None) -> Tensor | slice:
    """Leaves out tokens that have no label. On a GPU it needs a bound, since counting would make the host wait."""
    is_ignored = labels == ignore_index
    count = int((~is_ignored).sum()) if labels.is_cpu else at_most
    # A few tokens, such as each row's last, are not worth a copy of the others.
    if count is None or count > 0.97 * len(labels):
        return slice(None)
    return is_ignored.argsort(stable=True)[:count]


def take_rows(hidden: Tensor, rows: Tensor | slice) -> Tensor:
    return hidden if isinstance(rows, slice) else hidden.index_select(0, rows)


def chunk_length(vocab_size: int, width: int) -> int:
    """Each chunk passes over the whole weight gradient, so it must be long enough to pay for that."""
    return max(256, width // 2, 2**22 // vocab_size)


class FusedLoss(torch.autograd.Function):
    """Forward finds the gradients too, while it has the logits. Backward only scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        counted: Tensor,
        transform: LogitTransform,
        vocab_shard: VocabShard,
        with_gradients: bool,
    ) -> Tensor:
        wanted = [with_gradients and needed for needed in ctx.needs_input_grad[:3]]
        sums = GradientSums(hidden, weight, wanted) if any(wanted) else None
        rows, elsewhere = vocab_shard.locate(labels.masked_fill(~counted, 0)[:, None])  # [tokens, 1]
        losses = hidden.new_zeros(len(hidden), 1, dtype=torch.float32)
        for chunk in vocab_shard.chunks(*hidden.shape):
            softmax = vocab_shard.softmax(matmul(hidden[chunk], weight.T), bias, transform)
            right = softmax.label_logits(rows[chunk]).masked_fill_(elsewhere[chunk], 0)
            tops, masses, rights = vocab_shard.all_gather(torch.stack([*softmax.statistics(), right])).unbind(1)
            highest = tops.amax(dim=0)
            mass = (masses * (tops - highest).exp()).sum(dim=0)
            losses[chunk] = highest - rights.sum(dim=0) + mass.log()
            if sums is not None:
                lift = counted[chunk, None] * sums.lift
                errors = softmax.errors(highest, mass, lift, rows[chunk], lift * ~elsewhere[chunk])
                sums.add(chunk, errors, softmax.raw_logits)
        if sums is not None:
            ctx.save_for_backward(transform.slope_at_zero / sums.lift, sums.of_hidden, sums.of_weight, sums.of_bias)
            ctx.dtype = hidden.dtype
        return losses.masked_fill_(~counted[:, None], 0).sum()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        factor, *sums = ctx.saved_tensors
        gradients = [None if total is None else scaled(total, upstream * factor, ctx.dtype) for total in sums]
        return *gradients, None, None, None, None, None


def scaled(total: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """`total * factor` in `dtype`. It may use up `total`, since an fp32 copy would be as large as the weight."""
    if total.is_cuda and total.dtype != dtype:
        return torch.mul(total, factor, out=torch.empty_like(total, dtype=dtype))
    # A zero-bubble schedule keeps the graph, and comes here twice.
    return (total * factor if backward_keeps_graph() else total.mul_(factor)).to(dtype)


class GradientSums:
    """The three gradients in fp32, each `lift` times too large.

    The loss scale is not known in forward, and fp16 has no room for a small probability. So the errors are lifted as
    far as they can be with no matmul overflowing.
    """

    def __init__(self, hidden: Tensor, weight: Tensor, wanted: list[bool]) -> None:
        self._hidden = hidden
        self._weight = weight
        self.of_hidden, self.of_weight, self.of_bias = (
            hidden.new_zeros(shape, dtype=torch.float32) if is_wanted else None
            for shape, is_wanted in zip((hidden.shape, weight.shape, weight.shape[:1]), wanted, strict=True)
        )
        self.lift = hidden.new_ones((), dtype=torch.float32)
        if hidden.dtype == torch.float16:
            # A token's errors add up to at most 2 in size.
            self.lift = 2**14 / _power_of_two_above(torch.stack(weight.aminmax()).abs().max())

    def add(self, chunk: slice, errors: Tensor, scratch: Tensor) -> None:
        """`errors` is [chunk, held vocabulary]. `scratch` has that shape in the weight's type."""
        hidden = self._hidden[chunk]
        if self.of_bias is not None:
            self.of_bias += errors.sum(dim=0, dtype=torch.float32)
        errors = errors if errors.dtype == scratch.dtype else scratch.copy_(errors)
        if self.of_hidden is not None:
            self.of_hidden[chunk] = matmul(errors, self._weight)
        if self.of_weight is None:
            return
        if hidden.dtype == torch.float32:
            add_matmul(self.of_weight, errors.T, hidden)
            return
        size = _power_of_two_above(hidden.abs().sum(dim=0, dtype=torch.float32))  # [hidden]
        shrunk = (hidden / size).to(hidden.dtype)
        for total, slab in zip(self.of_weight.split(SLAB), errors.T.split(SLAB), strict=True):
            total.addcmul_(matmul(slab, shrunk), size)


def _power_of_two_above(values: Tensor) -> Tensor:
    """At least 1. Dividing by it rounds nothing."""
    return values.float().clamp(min=1).log2().ceil().exp2()
