"""The default: the loss that the model itself defines."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sennit.batching.agreement import CheckedBatch
from sennit.batching.batch import Batch
from sennit.batching.count import LossCounter
from sennit.batching.inputs import LABELS
from sennit.batching.micro_batches import MicroBatch
from sennit.errors import DataError, ModelError
from sennit.losses.base import Loss, LossSums, PassContext, first_output
from sennit.losses.per_token import flat_logits, token_losses
from sennit.model import traits


class OwnLoss(Loss):
    """The model returns its mean loss, which the micro-batch's count turns back into a sum."""

    gives_labels = True
    takes_trees = True

    def __init__(self, model: nn.Module, counter: LossCounter) -> None:
        self._counter = counter
        self._counts: dict[int, float] = {}
        """By the micro-batch's number. Each is taken before its pass, and where the user put it, to spare a wait."""
        is_stock = traits.stock_model(model) is not None
        self._needs_labels = is_stock and "labels" in inspect.signature(model.forward).parameters
        self.adds_up_over_rows = bool(traits.predicts_next_token(model))

    def check(self, checked: CheckedBatch) -> None:
        rows = checked.first_rows
        if self._needs_labels and rows is not None and "labels" not in rows:
            raise DataError(f"The batch has no labels, only {list(rows)}. Add them, or pass a loss_fn.")

    def with_targets(self, tokens: Batch, micro_batch: MicroBatch) -> Batch:
        self._counts[micro_batch.number] = self._counter.count(micro_batch.inputs)
        if self._counts[micro_batch.number]:
            return tokens
        return with_stand_in_labels(tokens)

    def __call__(self, output: Any, context: PassContext) -> LossSums:
        if tree := context.micro_batch.tree:
            # The model would take each token of the tree once.
            mean = SharedRowsLoss()(output, context).loss / max(1, int(tree.has_label.sum()))
            return LossSums(mean * self._counter.count(context.micro_batch.inputs))
        return LossSums(loss_in(output).float() * self._counts[context.micro_batch.number])


class SharedRowsLoss(Loss):
    """For `cp` and trees, where the model's own loss has no whole rows. A trial has shown it to be this one."""

    adds_up_over_rows = True
    takes_trees = True

    def __call__(self, output: Any, context: PassContext) -> LossSums:
        tree = context.micro_batch.tree
        if tree and tree.shares_labels:
            labels = context.tokens["shift_labels"]
            return LossSums(context.sum_over_labels(token_losses(flat_logits(first_output(output), labels), labels)))
        logits = first_output(output).float().flatten(0, 1)  # [tokens, vocabulary], lazy
        labels = context.tokens["shift_labels"].flatten()
        return LossSums(context.sum_over_rows(F.cross_entropy(logits, labels, reduction="sum")))


def with_stand_in_labels(tokens: Batch) -> Batch:
    """For rows with no label, whose loss is multiplied by zero. The mean over none is NaN, and would stay NaN."""
    return {key: torch.zeros_like(value) if key in LABELS else value for key, value in tokens.items()}


def loss_in(output: Any) -> Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, tuple | list):
        loss = loss[0]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ModelError(
            "The model returned no loss. Return the mean loss, alone or as `loss` in the output, or pass a loss_fn."
        )
    return loss.reshape(())
