"""A head's product and a loss for each token as one function, which holds the logits of only a few tokens at a time.

Unlike for a summed loss, each token's weight is not known before backward. So backward computes the logits again.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sennit.kernels.loss import GradientSums, LogitTransform, VocabShard, chunk_length, transformed
from sennit.kernels.products import multiply


class Head(NamedTuple):
    """Logits that have not been computed: `transform(hidden @ weight.T + bias)`."""

    hidden: Tensor  # [tokens, hidden]
    weight: Tensor  # [held words, hidden]
    bias: Tensor | None
    transform: LogitTransform

    def logits(self, chunk: slice) -> tuple[Tensor, Tensor | None, Tensor]:
        """In fp32. Also gives the slope of any softcap, and a tensor of their shape in the weight's type."""
        product = multiply(self.hidden[chunk], self.weight.T)
        return *transformed(product.float(), self.bias, self.transform), product


@dataclass
class Labels:
    """A target that puts all its probability on one word."""

    ids: Tensor  # [tokens]
    shard: VocabShard

    def agreement(self, chunk: slice, logits: Tensor) -> Tensor:
        """The held words' share of `sum(target * (logits - log(target)))`: [tokens, 1]."""
        rows, elsewhere = self.shard.locate(self.ids[chunk, None])
        return logits.gather(1, rows).masked_fill_(elsewhere, 0)

    def subtract_from(self, chunk: slice, probabilities: Tensor) -> None:
        rows, elsewhere = self.shard.locate(self.ids[chunk, None])
        probabilities.scatter_add_(1, rows, -(~elsewhere).float())


@dataclass
class Teacher:
    """A target that is another head's softmax."""

    head: Head
    shard: VocabShard

    def agreement(self, chunk: slice, logits: Tensor) -> Tensor:
        own = self._log_probs(chunk)
        return own.exp().mul_(own.neg_().add_(logits)).sum(dim=1, keepdim=True)

    def subtract_from(self, chunk: slice, probabilities: Tensor) -> None:
        probabilities.sub_(self._log_probs(chunk).exp_())

    def _log_probs(self, chunk: slice) -> Tensor:
        logits, _, _ = self.head.logits(chunk)
        return logits.sub_(self.shard.all_gather(logits.logsumexp(dim=1, keepdim=True)).logsumexp(dim=0))


def divergences(head: Head, target: Labels | Teacher) -> Tensor:
    """[tokens], in fp32: KL(target || softmax). For labels that is the cross-entropy.

    The gradient of `head.hidden` is only the held words' share.
    """
    return _Divergences.apply(*head, target)


class _Divergences(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Any, transform: LogitTransform, target: Any) -> Tensor:
        head, length = Head(hidden, weight, bias, transform), chunk_length(target.shard.total, hidden.shape[1])
        ctx.chunks = [slice(start, start + length) for start in range(0, len(hidden), length)]
        normalisers, agreements = hidden.new_zeros(2, len(hidden), 1, dtype=torch.float32)
        for chunk in ctx.chunks:
            logits, _, _ = head.logits(chunk)
            agreement, top = target.agreement(chunk, logits), logits.amax(dim=1, keepdim=True)
            own = logits.sub_(top).exp_().sum(dim=1, keepdim=True).log_() + top
            by_shard = target.shard.all_gather(torch.stack([own, agreement]))
            normalisers[chunk], agreements[chunk] = by_shard[:, 0].logsumexp(dim=0), by_shard[:, 1].sum(dim=0)
        ctx.save_for_backward(hidden, weight, bias, normalisers)
        ctx.transform, ctx.target = transform, target
        return (normalisers - agreements).flatten()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, normalisers = ctx.saved_tensors
        head, sums = Head(hidden, weight, bias, ctx.transform), GradientSums(hidden, weight, ctx.needs_input_grad[:3])
        # Scaled to at most 1, as `GradientSums` expects of a token's weight.
        largest = torch.cat([upstream.abs(), upstream.new_full((1,), 1e-30)]).max()
        for chunk in ctx.chunks:
            logits, slope, scratch = head.logits(chunk)
            ctx.target.subtract_from(chunk, errors := logits.sub_(normalisers[chunk]).exp_())
            errors.mul_(upstream[chunk, None] / largest * sums.lift)
            sums.add(chunk, errors if slope is None else errors.mul_(slope), scratch)
        factor, totals = (
            ctx.transform.slope_at_zero * largest / sums.lift,
            (sums.of_hidden, sums.of_weight, sums.of_bias),
        )
        return *(None if total is None else total.mul_(factor).to(hidden.dtype) for total in totals), None, None
