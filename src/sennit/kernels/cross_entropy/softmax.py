"""The softmax of one chunk of logits, in PyTorch's operators. A subclass gives it other kernels."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits: `scale * x`, or with a cap, `cap * tanh(scale * x)`."""

    scale: float = 1.0
    softcap: float | None = None

    def scaled_by(self, factor: float) -> "LogitTransform":
        return (
            LogitTransform(self.scale * factor)
            if self.softcap is None
            else LogitTransform(self.scale, self.softcap * factor)
        )

    @property
    def slope_at_zero(self) -> float:
        return self.scale if self.softcap is None else self.scale * self.softcap


def transformed(logits: Tensor, bias: Tensor | None, transform: LogitTransform) -> tuple[Tensor, Tensor | None]:
    """Works in place. Also gives the slope of the tanh, if there is one."""
    if bias is not None:
        logits.add_(bias)
    if transform.scale != 1:
        logits.mul_(transform.scale)
    if transform.softcap is None:
        return logits, None
    slope = logits.tanh_().square().neg_().add_(1)
    return logits.mul_(transform.softcap), slope


class Softmax:
    """Of this rank's share of the vocabulary. Each tensor that is not as wide as the logits is [tokens, 1].

    The caller asks for `statistics`, combines those of all shares, and then asks for `errors`.
    """

    chunk_factor = 1
    """How many times longer than usual a chunk may be, for needing less memory."""

    def __init__(self, raw_logits: Tensor, bias: Tensor | None, transform: LogitTransform) -> None:
        """`raw_logits` is the head's matmul, [tokens, held vocabulary]. It is overwritten."""
        self.raw_logits = raw_logits
        self.bias = bias
        self.transform = transform
        self._powers: tuple[Tensor, Tensor, Tensor | None] | None = None

    def label_logits(self, labels: Tensor) -> Tensor:
        """Call it first. A label outside the share fails here, whatever the kernels."""
        bias = None if self.bias is None else self.bias[labels]
        return transformed(self.raw_logits.gather(1, labels).float(), bias, self.transform)[0]

    def statistics(self) -> tuple[Tensor, Tensor]:
        """Each token's greatest logit, and the sum of `exp(logit - greatest)`."""
        logits, slope = transformed(self.raw_logits.float(), self.bias, self.transform)
        top = logits.amax(dim=1, keepdim=True)
        self._powers = logits.sub_(top).exp_(), top, slope
        return top, logits.sum(dim=1, keepdim=True)

    def errors(self, top: Tensor, mass: Tensor, weights: Tensor, labels: Tensor, label_weights: Tensor) -> Tensor:
        """`weights * exp(logit - top) / mass`, less `label_weights` at the labels, times the slope of any softcap.

        It is the gradient of `raw_logits`, but for `transform.slope_at_zero`. It may be in fp32.
        """
        if self._powers is None:
            logits, slope = transformed(self.raw_logits.float(), self.bias, self.transform)
            errors = logits.sub_(top).exp_().mul_(weights / mass)
        else:
            powers, own_top, slope = self._powers
            errors = powers.mul_((own_top - top).exp() / mass * weights)
        errors.scatter_add_(1, labels, -label_weights)
        return errors if slope is None else errors.mul_(slope)


class CompiledSoftmax(Softmax):
    """The same arithmetic as two pure functions, which Inductor fuses so that no fp32 logits exist."""

    def statistics(self) -> tuple[Tensor, Tensor]:
        return torch.compile(_statistics, dynamic=True)(self.raw_logits, self.bias, self.transform)

    def errors(self, top: Tensor, mass: Tensor, weights: Tensor, labels: Tensor, label_weights: Tensor) -> Tensor:
        columns = top, weights / mass, labels, label_weights
        return torch.compile(_errors, dynamic=True)(self.raw_logits, self.bias, self.transform, *columns)


def _statistics(raw_logits: Tensor, bias: Tensor | None, transform: LogitTransform) -> tuple[Tensor, Tensor]:
    logits, _ = transformed(raw_logits.to(torch.float32, copy=True), bias, transform)
    top = logits.amax(dim=1, keepdim=True)
    return top, (logits - top).exp().sum(dim=1, keepdim=True)


def _errors(
    raw_logits: Tensor,
    bias: Tensor | None,
    transform: LogitTransform,
    top: Tensor,
    factors: Tensor,
    labels: Tensor,
    label_weights: Tensor,
) -> Tensor:
    logits, slope = transformed(raw_logits.to(torch.float32, copy=True), bias, transform)
    is_label = torch.arange(raw_logits.shape[1], device=raw_logits.device) == labels
    errors = (logits - top).exp() * factors - is_label * label_weights
    return (errors if slope is None else errors * slope).to(raw_logits.dtype)
