"""Trains the unmodified model in one process, on the objective that the engine promises."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from sennit.engine.balancing import Balancing
from sennit.engine.batch import Batch, count_rows, count_tokens, padding_mask, take_rows
from sennit.engine.task import Task
from sennit.moe.balance import PooledBalance
from sennit.options import Options
from sennit.weights import list_weights

aten = torch.ops.aten


def sgd(model: nn.Module) -> torch.optim.Optimizer:
    """AdamW would magnify gradients that are rounding noise around zero."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


@dataclass(frozen=True)
class Objective:
    """What the engine has found out about the task."""

    micro_batch: int | None
    shifts: bool | None


class Alone:
    def __init__(self, model: nn.Module, options: Options, hooks: Mapping[str, Any], device: torch.device) -> None:
        self.model, self._options, self._device = model.to(device), options, device
        self._optimizer, self._task = sgd(model), Task(model, hooks.get("loss_fn"), hooks.get("count_fn"))
        weights = list_weights(model)
        for weight in weights:
            weight.master = weight.installed
        self._balancing = Balancing(model, weights, options)
        self._watch = self._balancing.watch()

    def loss(self, batch: Batch) -> float:
        batch = self._on_device(batch)
        self._task.check(batch)
        self._task.require_labels(batch)
        return float(self._task.summed_loss(self.model(**self._task.inputs(batch, with_loss=True)), batch))

    def backward(self, batch: Batch, objective: Objective) -> dict[str, float]:
        self._optimizer.zero_grad()
        self._task.shifts, rows = objective.shifts, count_rows(batch)
        size, count, tokens = objective.micro_batch or rows, self._task.count(batch) or 1, count_tokens(batch)
        self._counts = torch.zeros(sum(self._watch.sizes), dtype=torch.int64, device=self._device)
        numbers = dict.fromkeys(["loss", *(term.name for term in self._balancing.terms)], 0.0)
        for start in range(0, rows, size):
            micro = self._on_device(take_rows(batch, start, start + size))
            with self._watch.watching(padding_mask(micro)) as routing:
                total = self._task.summed_loss(self.model(**self._task.inputs(micro, with_loss=True)), micro) / count
            self._watch.add_counts(routing, self._counts)
            numbers["loss"] += total.item()
            for term in self._balancing.terms:
                if isinstance(term.formula, PooledBalance):
                    value = self._family_term(micro)
                else:
                    value = term.formula.term(torch.stack(term.formula.sums(routing)).sum(dim=0))
                value = value * count_tokens(micro) / tokens
                numbers[term.name] += value.item()
                total = total + term.weight * value
            total.backward()
        gradients = [parameter.grad for parameter in self.model.parameters() if parameter.grad is not None]
        return numbers | {"grad_norm": float(torch.stack([each.double().norm() for each in gradients]).norm())}

    def update(self) -> None:
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self._options.clip or torch.inf)
        self._optimizer.step()
        if self._balancing.bias:
            self._balancing.bias.update([layer.tolist() for layer in self._counts.split(self._watch.sizes)[:-1]])

    def gradients(self) -> dict[str, torch.Tensor]:
        trainable = ((name, each) for name, each in self.model.named_parameters() if each.requires_grad)
        return {
            name: each.new_zeros(()).expand_as(each) if each.grad is None else each.grad for name, each in trainable
        }

    def weights(self) -> dict[str, torch.Tensor]:
        return {w.name: w.installed.detach() for w in list_weights(self.model) if w.dtype.is_floating_point}

    def _on_device(self, batch: Batch) -> Batch:
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(self._device), dict(batch))

    def _family_term(self, micro: Batch) -> torch.Tensor:
        """From the family's own code, and not from Sennit's version of it."""
        return self.model(**self._task.inputs(micro, with_loss=False) | {"output_router_logits": True}).aux_loss


class ReversedSums(TorchDispatchMode):
    """Each matrix product adds its terms in the opposite order. Nothing else changes."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in (aten.mm, aten.addmm, aten.bmm):
            args = (*args[:-2], args[-2].flip(-1), args[-1].flip(-2))
        return func(*args, **kwargs or {})
