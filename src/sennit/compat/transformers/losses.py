"""A batch's loss, as transformers' Trainer takes it: already divided by `num_items_in_batch`, where that is known."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from sennit.batching.agreement import CheckedBatch
from sennit.batching.batch import IGNORED, Batch, to_device
from sennit.batching.micro_batches import MicroBatch
from sennit.errors import ModelError, OptionError
from sennit.losses.base import Loss, LossSums, PassContext, first_output
from sennit.losses.own import SharedRowsLoss, loss_in, with_stand_in_labels
from sennit.losses.per_token import flat_logits, token_losses
from sennit.model import traits


class TrainerLoss(Loss):
    adds_up_over_rows = True
    """The engine never cuts the collator's batches."""

    def __init__(self, model: nn.Module) -> None:
        self._shifts = bool(traits.predicts_next_token(model))
        self.num_items: dict[int, Tensor] | None = None
        """By the micro-batch's number. None if the Trainer does not count labels for this model."""

    def check(self, checked: CheckedBatch) -> None:
        """What its labels are called, and whether it needs any, is the model's business."""

    def with_targets(self, tokens: Batch, micro_batch: MicroBatch) -> Batch:
        return tokens

    def num_items_of(self, micro_batch: MicroBatch) -> Tensor | None:
        if self.num_items is None:
            return None
        return self.num_items.get(micro_batch.number, torch.tensor(1)).clamp(min=1)

    def count_labels(self, batch: Batch) -> int | None:
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, Tensor):
            return None
        if self._shifts and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return int((labels != IGNORED).sum())


class ModelLoss(TrainerLoss):
    """The model's own."""

    gives_labels = True

    def __init__(self, model: nn.Module, takes_num_items: bool) -> None:
        super().__init__(model)
        self._takes_num_items = takes_num_items
        self._needs_labels = self._shifts

    def check(self, checked: CheckedBatch) -> None:
        if self._needs_labels:
            Loss.check(self, checked)

    def with_targets(self, tokens: Batch, micro_batch: MicroBatch) -> Batch:
        if self.count_labels(micro_batch.inputs) != 0:
            return tokens
        return with_stand_in_labels(tokens)

    def model_keywords(self, micro_batch: MicroBatch) -> dict[str, Any]:
        num_items = self.num_items_of(micro_batch)
        return {"num_items_in_batch": num_items} if self._takes_num_items and num_items is not None else {}

    def __call__(self, output: Any, context: PassContext) -> LossSums:
        return LossSums(loss_in(output).float() * (self.count_labels(context.micro_batch.inputs) != 0))


class NextTokenLoss(TrainerLoss):
    """The cross-entropy, fused with the head. TRL's SFT takes this in place of the model's loss, and so must `cp`."""

    takes_trees = True

    def __init__(self, model: nn.Module, is_dft: bool = False) -> None:
        """With `is_dft`, each token's loss is weighted by the token's own probability."""
        super().__init__(model)
        self._is_dft = is_dft

    def check(self, checked: CheckedBatch) -> None:
        Loss.check(self, checked)

    def with_targets(self, tokens: Batch, micro_batch: MicroBatch) -> Batch:
        return Loss.with_targets(self, tokens, micro_batch)

    def __call__(self, output: Any, context: PassContext) -> LossSums:
        if self._is_dft:
            labels = context.tokens["shift_labels"]
            losses = token_losses(flat_logits(first_output(output), labels), labels)
            summed = context.sum_over_labels(losses * losses.detach().neg().exp())
        else:
            summed = SharedRowsLoss()(output, context).loss
        num_items = self.num_items_of(context.micro_batch) or self.count_labels(context.micro_batch.inputs)
        return LossSums(summed / int(num_items or 1))


class FunctionLoss(TrainerLoss):
    """`compute_loss_func`, or label smoothing. As in transformers, the model does not get the labels."""

    reads_output = True

    def __init__(self, model: nn.Module, function: Callable[..., Tensor], stages: int) -> None:
        super().__init__(model)
        self._function = function
        self._shows_routers = "output_router_logits" in traits.training_keywords(model)
        if self._shows_routers and stages > 1:
            raise OptionError(
                f"compute_loss_func may read the routers' logits, and with pp={stages} no rank has them all. "
                "Set the config's output_router_logits to False, or use pp=1."
            )

    def model_keywords(self, micro_batch: MicroBatch) -> dict[str, Any]:
        return {"output_router_logits": True} if self._shows_routers else {}

    def __call__(self, output: Any, context: PassContext) -> LossSums:
        micro_batch = context.micro_batch
        labels, num_items = to_device(
            (micro_batch.inputs.get("labels"), self.num_items_of(micro_batch)), context.device
        )
        if micro_batch.is_filler:
            # The function might give NaN for these rows, or keep a note of them.
            return LossSums(first_output(output).float().sum() * 0)
        loss = self._function(output, labels, num_items_in_batch=num_items)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            raise ModelError("compute_loss_func must return one number, as a tensor.")
        return LossSums(loss.float().reshape(()))
