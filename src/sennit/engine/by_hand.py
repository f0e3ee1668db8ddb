"""A hand-written loop: the user calls the model on this rank's own data, makes a loss, and hands that back."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from sennit.batching.batch import padding_mask, to_device
from sennit.core.world import Group
from sennit.engine.metrics import StepMetrics
from sennit.engine.refusals import check_parameters
from sennit.engine.step import Step
from sennit.errors import LayoutError, OptionError
from sennit.routing.recorder import Routing


def forward_by_hand(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    layout = step.parallel.groups.layout
    if layout.pp > 1:
        raise LayoutError(f"With pp={layout.pp} no rank has the whole model to call. Use step, or pp=1.")
    if layout.cp > 1:
        raise LayoutError(f"With cp={layout.cp} no rank has whole rows to return. Use step, or cp=1.")
    if torch.is_grad_enabled():
        check_parameters(step.blueprint.weights)
        if ignored := " and ".join(step.balancing.only_in_step):
            raise OptionError(
                f"engine(...) trains on the loss that you pass, which would lack the term of {ignored}. "
                "Use step, or leave that option out."
            )
    routing = Routing.before_pass(to_device(padding_mask(kwargs), step.device), Group())
    named = dict(zip(["input_ids"], args, strict=False)) | kwargs
    step.documents.check(named)
    documents = step.documents.documents_of(named, reads_padding=True)
    if documents:
        args = ()
        kwargs = documents.share(named)
        del kwargs["real_tokens"]
    args, kwargs = step.to_model((args, kwargs))

    with step.randomness.of(step.parallel.groups.along("dp").index), step.documents.running(documents):
        output = step.parallel.root(partial(step.call_model, args, kwargs, routing))
    if torch.is_grad_enabled():
        step.randomness.rounds += 1
        step.recorder.add_counts(routing, _metrics(step).counts)
    return output


def backward_by_hand(step: Step, mean_loss: Tensor) -> None:
    with step.accumulation.running_backward():
        # Gradients are only ever summed over the ranks, so this is what makes them a mean.
        share = mean_loss.float() / step.parallel.groups.along("dp").size
        _metrics(step).losses[0] += share.detach().reshape(())
        step.parallel.storage.before_backward(is_last=True)
        (share * step.updater.scale.value).backward()


def _metrics(step: Step) -> StepMetrics:
    if step.accumulation.by_hand is None:
        step.accumulation.by_hand = step.reducer.zeros(count=0)
    return step.accumulation.by_hand
