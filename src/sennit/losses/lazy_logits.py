"""Logits that are not computed until it is known what the model does with them.

Scaling, capping, reshaping and slicing by token are noted. A plain cross-entropy then runs fused with the head.
Anything else computes the whole logits and carries on with those.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.core.torch_private import tree_map_only, without_subclass_overrides, wrapper_subclass
from sennit.kernels.cross_entropy.softmax import LogitTransform
from sennit.kernels.cross_entropy.summed import labelled_rows, take_rows
from sennit.parallel.tensor.vocabulary import VocabParallel

PROPERTIES = {getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "requires_grad")}
QUESTIONS = PROPERTIES | {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__}
MULTIPLICATIONS = {torch.mul, Tensor.mul, Tensor.__mul__, Tensor.__rmul__}
DIVISIONS = {torch.div, Tensor.div, Tensor.__truediv__}
RESHAPES = {Tensor.view, Tensor.reshape, Tensor.flatten, Tensor.contiguous, torch.reshape, torch.flatten}
PLAIN_LOSS = {"weight": None, "size_average": None, "reduce": None, "label_smoothing": 0.0}


@dataclass(frozen=True)
class HeadInputs:
    """The logits are `transform(hidden @ weight.T + bias)`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    split: VocabParallel
    most_labels: int | None = None
    transform: LogitTransform = LogitTransform()
    with_gradients: bool = field(default_factory=torch.is_grad_enabled)
    family: list["weakref.ref[LazyLogits]"] = field(default_factory=list)
    """All that came from one call of the head, oldest first."""

    def holds_now(self) -> bool:
        """Whether grad mode is as it was at the head, and autocast off, so that deferring changes no result."""
        is_autocast = torch.is_autocast_enabled(self.hidden.device.type)
        return self.with_gradients == torch.is_grad_enabled() and not is_autocast


def lazy_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, split: VocabParallel, most_labels: int | None = None
) -> Tensor:
    # The model is free to overwrite its hidden state once the head has returned.
    head = HeadInputs(hidden.clone(), weight, bias, split, most_labels)
    if not head.holds_now():
        return split.logits(hidden, weight, bias)
    like = torch.empty(*hidden.shape[:-1], split.total, dtype=hidden.dtype, device="meta")
    return _Defer.apply(head, like, lambda *inputs: split.logits(*inputs), head.hidden, weight, bias)


class LazyLogits(Tensor):
    head: HeadInputs
    like: Tensor
    """Its shape, strides and type, on the meta device."""
    compute: Callable[..., Tensor]
    inputs: tuple[Any, ...]
    whole: Tensor | None

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(first := args[0], cls) and first.whole is None:
            if func in QUESTIONS:
                with without_subclass_overrides():
                    return func(*args, **kwargs)
            if first.head.holds_now():
                handle = _fused_loss if func is F.cross_entropy else _deferred
                if (result := handle(func, first, args[1:], kwargs)) is not None:
                    return result
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, _whole, (args, kwargs or {}))
        return func(*args, **kwargs)


def _whole(logits: LazyLogits) -> Tensor:
    """Computes the whole family at once, so that a change in place reaches just the tensors that it would have."""
    head = logits.head
    with torch.set_grad_enabled(head.with_gradients), torch.autocast(head.hidden.device.type, enabled=False):
        while head.family:
            if (member := head.family.pop(0)()) is not None:
                member.whole = member.compute(*tree_map_only(LazyLogits, lambda older: older.whole, member.inputs))
                member.inputs = ()
    assert logits.whole is not None
    return logits.whole


class _Defer(torch.autograd.Function):
    """Makes lazy logits. Its backward is for a model's own autograd function, which takes them without asking."""

    @staticmethod
    def forward(ctx: Any, head: HeadInputs, like: Tensor, compute: Callable[..., Tensor], *inputs: Any) -> Tensor:
        logits = wrapper_subclass(LazyLogits, like, head.hidden.device)
        vars(logits).update(head=head, like=like, compute=compute, inputs=inputs, whole=None)
        head.family.append(weakref.ref(logits))  # type: ignore[arg-type]
        ctx.compute = compute
        ctx.inputs = inputs
        return logits

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        needs = zip(ctx.inputs, ctx.needs_input_grad[3:], strict=True)
        inputs = [value.detach().requires_grad_() if needed else value for value, needed in needs]
        with torch.enable_grad():
            ctx.compute(*inputs).backward(grad_output)
        return None, None, None, *(getattr(value, "grad", None) for value in inputs)


def _deferred(func: Callable[..., Any], logits: LazyLogits, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The result as lazy logits, if `HeadInputs` can describe it."""
    head = logits.head
    transform = logits.head.transform
    is_by_number = len(args) == 1 and not kwargs and isinstance(args[0], int | float) and args[0] != 0

    def compute(tensor: Tensor) -> Tensor:
        return func(tensor, *args, **kwargs)

    like = logits.like
    if func in MULTIPLICATIONS | DIVISIONS and is_by_number:
        head = replace(head, transform=transform.scaled_by(args[0] if func in MULTIPLICATIONS else 1 / args[0]))
    elif func in (torch.tanh, Tensor.tanh) and not kwargs and transform.softcap is None:
        head = replace(head, transform=LogitTransform(transform.scale, softcap=1.0))
    elif func in (Tensor.float, Tensor.to):
        target = compute(head.hidden.new_empty(0, dtype=like.dtype))
        if target.device != head.hidden.device or target.dtype not in (like.dtype, torch.float32):
            return None
        like = like.to(target.dtype)
    elif func in RESHAPES or (func is Tensor.__getitem__ and _are_slices(args[0])):
        like = compute(like)
        width = head.hidden.shape[-1]
        if like.shape[-1:] != logits.like.shape[-1:] or like.dtype != logits.like.dtype:
            return None
        hidden = head.hidden.reshape(*like.shape[:-1], width) if func in RESHAPES else compute(head.hidden)
        if hidden.shape != (*like.shape[:-1], width):
            return None
        head = replace(head, hidden=hidden)
    else:
        return None
    return _Defer.apply(head, like, compute, logits)


def _are_slices(index: Any) -> bool:
    return all(part is ... or isinstance(part, slice) for part in (index if isinstance(index, tuple) else [index]))


def _fused_loss(func: Callable[..., Any], logits: LazyLogits, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    (labels,) = args
    head = logits.head
    is_plain = kwargs["weight"] is None and all(kwargs[name] == value for name, value in PLAIN_LOSS.items())
    are_ids = labels.dtype == torch.int64 and logits.ndim == 2 and labels.shape == logits.shape[:1]
    if not (is_plain and are_ids and kwargs["reduction"] in ("mean", "sum")):
        return None
    ignored = kwargs["ignore_index"]
    rows = labelled_rows(labels, ignored, head.most_labels if ignored == -100 else None)
    hidden = take_rows(head.hidden, rows)
    kept = labels[rows]
    loss = head.split.summed_loss(hidden, head.weight, head.bias, kept, ignored, head.transform)
    if kwargs["reduction"] == "mean":
        count = (labels != ignored).sum()
        # As in PyTorch, the mean over no labels is NaN, and its gradient zero.
        loss = (loss / count.clamp(min=1)).masked_fill(count == 0, torch.nan)
    return loss.to(logits.dtype)
