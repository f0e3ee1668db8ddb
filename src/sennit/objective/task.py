"""The task: what the model is called with, what its loss is, and what that is divided by."""

import inspect
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import nn

from sennit.core.torch_private import tree_leaves, tree_map_only
from sennit.core.world import World
from sennit.errors import DataError, ModelError, OptionError
from sennit.model import traits
from sennit.objective.batch import Batch, count_rows, padding_mask
from sennit.objective.images import Images

IGNORED = -100
FOR_THE_ENGINE = {"attention_mask", "real_tokens", "labels", "shift_labels", "routed_experts"}
LossFunction = Callable[[Any, Batch], torch.Tensor]
TokenLossFunction = Callable[[torch.Tensor, Batch], Any]
CountFunction = Callable[[Batch], Any]


class Task:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: LossFunction | None,
        count_fn: CountFunction | None,
        token_loss_fn: TokenLossFunction | None = None,
        has_teacher: bool = False,
    ) -> None:
        for name, function in (("loss_fn", loss_fn), ("count_fn", count_fn), ("token_loss_fn", token_loss_fn)):
            if function is not None and not callable(function):
                raise OptionError(f"{name}={function!r} cannot be called. Pass a function, or leave it out.")
        losses = {"loss_fn": loss_fn is not None, "token_loss_fn": token_loss_fn is not None, "teacher": has_teacher}
        if len(given := list(filter(losses.get, losses))) > 1:
            raise OptionError(f"{' and '.join(given)} each say what the loss is. Pass one.")
        self._loss_fn, self._count_fn, self.token_loss_fn = loss_fn, count_fn, token_loss_fn
        self.uses_own_loss, self.reads_output = not given, loss_fn is not None
        self.is_on_trial = False
        """Whether the user's function is given rows that it may not expect. If it fails on them, the loss is NaN."""
        self._accepted = traits.accepted_inputs(model)
        self._keywords = traits.training_keywords(model)
        self.shows_router_logits = self.reads_output and "output_router_logits" in self._keywords
        self._vocabulary = traits.vocabulary_size(model)
        self._parameters = inspect.signature(model.forward).parameters
        self._is_stock = traits.stock_model(model) is not None
        self.images = Images(model, World.expected_size())
        self.shifts = True if token_loss_fn or has_teacher else traits.predicts_next_token(model)
        """Whether a row's first label is never predicted. None until a run of the model has shown it."""

    def check(self, batch: Batch) -> None:
        named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in self._parameters.items():
            if parameter.kind in named and parameter.default is parameter.empty and name not in batch:
                raise DataError(f"The model's forward needs {name!r}, and the batch has only {list(batch)}.")
        if self._count_fn is not None:
            # A bad count of one rank's own rows has to stop the other ranks too.
            self.count(batch)
        if self._vocabulary is None:
            return
        is_unread = self._loss_fn is None and self._accepted is not None and "pixel_values" not in self._accepted
        if is_unread and batch.get("pixel_values") is not None:
            raise DataError("The batch has pixel_values, but the model reads no images. Use a multimodal model.")
        for key in ("input_ids", "attention_mask", "labels", "shift_labels"):
            # Some families take a dict of masks, one for each kind of layer.
            if not isinstance(value := batch.get(key), torch.Tensor | Mapping | None):
                raise DataError(f"{key} is a {type(value).__name__}. It must be a tensor: use torch.tensor on it.")
        if not isinstance(ids := batch.get("input_ids", batch.get("inputs_embeds")), torch.Tensor) or ids.ndim < 2:
            raise DataError(f"The batch needs input_ids, a tensor of [rows, length]. It has {list(batch)}.")
        if (mask := padding_mask(batch)) is not None and mask.shape != ids.shape[:2]:
            key = "real_tokens" if "real_tokens" in batch else "attention_mask"
            raise DataError(f"{key} has the shape {list(mask.shape)}. It must be {list(ids.shape[:2])}.")
        for key in ("input_ids", "labels", "shift_labels") if self.shifts else ("input_ids",):
            if not isinstance(values := batch.get(key), torch.Tensor):
                continue
            if values.is_floating_point() or values.shape != ids.shape[:2] or not values.numel():
                raise DataError(f"{key} is {values.dtype} {list(values.shape)}. It must be integers, [rows, length].")
            wrong = values[((values < 0) & ((values != IGNORED) | (key == "input_ids"))) | (values >= self._vocabulary)]
            if len(wrong):
                raise DataError(
                    f"{key} has the token id {int(wrong[0])}, outside the model's vocabulary of {self._vocabulary}. "
                    "Use the model's own tokenizer, or resize its embeddings."
                )

    def require_labels(self, batch: Batch, by_token: bool = False) -> None:
        if (by_token or not (self.uses_own_loss or self.reads_output)) and batch.get("labels") is None:
            raise DataError(
                f"The batch has no labels, only {list(batch)}. Add them, with -100 for tokens to leave out."
            )
        if self._loss_fn is None and self._is_stock and "labels" in self._parameters and "labels" not in batch:
            raise DataError(f"The batch has no labels, only {list(batch)}. Add them, or pass a loss_fn.")

    def could_shift(self, batch: Batch) -> bool:
        """Whether the count depends on `shifts`."""
        labels = batch.get("labels")
        is_sequence = isinstance(labels, torch.Tensor) and labels.ndim == 2 and not labels.is_floating_point()
        return is_sequence and self._count_fn is None

    def count(self, batch: Batch) -> float:
        if self._count_fn is not None:
            count = float(self._count_fn(batch))
            if not (math.isfinite(count) and count >= 0):
                raise DataError(f"count_fn returned {count}. It must return a number, 0 or more.")
            return count
        labels = batch.get("shift_labels", batch.get("labels"))
        if not isinstance(labels, torch.Tensor) or labels.is_floating_point():
            return count_rows(self.images.by_row(batch))
        if self.shifts and "shift_labels" not in batch:
            labels = labels[..., 1:]
        return int((labels != IGNORED).sum())

    def for_model(self, batch: Batch) -> dict[str, Any]:
        """The parts that the model takes, and those that the engine itself reads in a pass."""
        wanted = batch if self._accepted is None else self._accepted | FOR_THE_ENGINE
        return {key: value for key, value in batch.items() if key in wanted}

    def inputs(self, batch: Batch, with_loss: bool, has_labels: bool = True) -> dict[str, Any]:
        inputs = {key: value for key, value in batch.items() if self._accepted is None or key in self._accepted}
        inputs.pop("routed_experts", None)
        for key in {"labels", "shift_labels"} & set(inputs):
            is_required = key in self._parameters and self._parameters[key].default is inspect.Parameter.empty
            if not with_loss and not is_required:
                del inputs[key]
            elif not has_labels:
                # The mean over no labels is NaN, and zero times NaN stays NaN.
                inputs[key] = torch.zeros_like(inputs[key])
        return inputs | self._keywords

    def summed_loss(self, output: Any, batch: Batch, count: float | None = None) -> torch.Tensor:
        """`count` is this batch's, if the caller has it."""
        if self._loss_fn is None:
            return _own_loss(output).float() * (self.count(batch) if count is None else count)
        return self._checked("loss_fn", self._call(self._loss_fn, output, batch), lambda: first_output(output))

    def token_loss(self, log_probs: torch.Tensor, batch: Batch) -> tuple[torch.Tensor, Mapping[str, Any]]:
        """The summed loss, and the sums to report."""
        result = self._call(self.token_loss_fn, log_probs, batch)
        loss, sums = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
        if not isinstance(sums, Mapping) or any(torch.as_tensor(each).numel() != 1 for each in sums.values()):
            raise ModelError(
                "Beside its loss, token_loss_fn may return only a dict with one summed number for each name."
            )
        return self._checked("token_loss_fn", loss, lambda: log_probs), sums

    def _call(self, function: Any, output: Any, batch: Batch) -> Any:
        if not self.is_on_trial:
            return function(output, batch)
        with suppress(Exception):
            return _with_size_of_gradient(function, output, batch)
        return torch.tensor(torch.nan)

    def _checked(self, name: str, loss: Any, source: Callable[[], torch.Tensor]) -> torch.Tensor:
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
            got = f"shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else f"a {type(loss).__name__}"
            raise ModelError(f"{name} returned {got}. It must return one summed loss, as a tensor.")
        if torch.is_grad_enabled() and not loss.requires_grad:
            # A constant, for rows with nothing to learn. Backward must still run here, as it does on the other ranks.
            loss = loss + source().sum() * 0
        return loss.float().reshape(())


@torch.enable_grad()
def _with_size_of_gradient(function: Any, output: Any, batch: Batch) -> torch.Tensor:
    """For a trial. A policy gradient's loss may be 0 however the rows are cut, so its gradient has to add up too."""
    leaves = []

    def as_leaf(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        leaves.append(tensor.detach().requires_grad_())
        return leaves[-1].clone()

    result = function(tree_map_only(torch.Tensor, as_leaf, output), batch)
    loss = (result[0] if isinstance(result, tuple) else result).float().reshape(())
    gradients = torch.autograd.grad(loss, leaves, allow_unused=True) if loss.requires_grad and leaves else ()
    # The model's own loss is a mean, so its gradient would not add up in any case.
    sizes = (each.abs().sum(dtype=torch.float32) for each in gradients if each is not None and each.ndim)
    return loss.detach() + sum(sizes)


def _own_loss(output: Any) -> torch.Tensor:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if isinstance(loss, tuple | list):
        loss = loss[0]
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise ModelError(
            "The model returned no loss. Return the mean loss, alone or as `loss` in the output, or pass a loss_fn."
        )
    return loss.reshape(())


def first_output(output: Any) -> torch.Tensor:
    """The first tensor that has rows: not a loss."""
    is_record = hasattr(output, "__dict__") and not isinstance(output, torch.Tensor | Mapping | tuple)
    for leaf in tree_leaves(vars(output) if is_record else output):
        if isinstance(leaf, torch.Tensor) and leaf.ndim > 0:
            return leaf
    raise ModelError("The model returned no tensor with a row for each row of the batch. Return its logits.")
