"""Trials of a loss. They need the real model and real rows, so the engine makes them on its first batches.

The engine may cut a batch only if the loss of some rows is the sum of their losses alone. A mean over the batch, or a
baseline that the rows share, is not.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from sennit.batching.batch import IGNORED, Batch, count_rows, take_rows, to_device
from sennit.batching.images import with_images_joined
from sennit.batching.micro_batches import MicroBatch
from sennit.core.randomness import seeded
from sennit.core.torch_private import tree_map_only
from sennit.moe.layer import MoE
from sennit.probe.rule import attempt

LossOf = Callable[[MicroBatch], float]
"""Runs one micro-batch on all ranks, without gradients, and gives its summed loss."""
ROUNDING = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""The share by which a loss may change through rounding alone, and the experts that it makes a token choose."""


def with_first_label(rows: Batch, label: int) -> Batch:
    """Two of these have the same loss if the model predicts the next token, and so ignores a row's first label."""
    labels = torch.zeros_like(rows["labels"])
    labels[:, 0] = label
    changed = {**rows, "labels": labels}
    mask = rows.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:
        changed["attention_mask"] = torch.ones_like(mask)
    return changed


@contextmanager
def poisoned_aux_loss(layers: Sequence[MoE]) -> Iterator[None]:
    """Within it a loss is NaN if the model, or its `loss_fn`, adds one of these layers' `aux_loss` to it."""

    def poison(_layer: nn.Module, _inputs: Any, result: Any) -> Any:
        return result._replace(aux_loss=result.aux_loss * torch.nan)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(poison))
        yield


def on_trial(function: Callable[[Any, Batch], Any]) -> Callable[[Any, Batch], Tensor]:
    """A user's loss function, for rows that it may not expect. It gives NaN where it fails, which denies the cut.

    A policy gradient's loss may be 0 however the rows are cut, so the size of its gradient is added to it.
    """

    def guarded(output: Any, batch: Batch) -> Tensor:
        verdict = attempt(_with_size_of_gradient, function, output, batch)
        return verdict.evidence if verdict else torch.tensor(torch.nan)

    return guarded


@torch.enable_grad()
def _with_size_of_gradient(function: Any, output: Any, batch: Batch) -> Tensor:
    leaves = []

    def as_leaf(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        leaves.append(tensor.detach().requires_grad_())
        return leaves[-1].clone()

    result = function(tree_map_only(Tensor, as_leaf, output), batch)
    loss = (result[0] if isinstance(result, tuple) else result).float().reshape(())
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad and leaves else ()
    # The model's own loss is a mean, so its gradient would not add up in any case.
    sizes = (each.abs().sum(dtype=torch.float32) for each in gradients if each is not None and each.ndim)
    return loss.detach() + sum(sizes)


@torch.no_grad()
def token_loss_adds_up(function: Any, batch: Batch, together: int, seed: int, device: torch.device) -> bool | None:
    """A `token_loss_fn` needs no model, so all rows are tried, on random log-probabilities. None if unclear."""
    batch = to_device(dict(batch), device)
    rows = count_rows(batch)
    with seeded(seed, device):
        log_probs = -2 * torch.rand(batch["labels"].shape, device=device) * (batch["labels"] != IGNORED)

    def loss_of(start: int, stop: int) -> float:
        return float(on_trial(function)(log_probs[start:stop], take_rows(batch, start, stop)))

    with seeded(0, device):
        apart = [loss_of(start, start + together) for start in range(0, rows, together)]
        return _adds_up(loss_of(0, rows), loss_of(0, rows), apart, ROUNDING[torch.float32])


def model_loss_adds_up(loss_of: LossOf, sample: Batch, together: int, dtype: torch.dtype, is_own: bool) -> bool | None:
    """The model runs on each run of rows of the sample, and on all of them. None if the sample cannot tell."""
    numbers = itertools.count()

    def run(rows: Batch) -> float:
        # Each pass has random numbers of its own, so a loss that is only noisy shows when it is repeated.
        return loss_of(MicroBatch(with_images_joined(rows), next(numbers)))

    apart = [run(take_rows(sample, start, start + together)) for start in range(0, count_rows(sample), together)]
    if is_own and math.isnan(sum(apart)):
        return None  # That is no crash: the model has run, and these rows' loss is NaN in any layout.
    return _adds_up(run(sample), run(sample), apart, ROUNDING[dtype])


def _adds_up(together: float, again: float, apart: list[float], rounding: float) -> bool | None:
    if math.isnan(together + again + sum(apart)):
        return False
    if together != again:
        return True  # A random loss has no one result that a cut could change.
    size = max(abs(together), sum(map(abs, apart)))
    return abs(together - sum(apart)) <= rounding * size if size else None
