"""Finds where a pass's first NaN or infinity arises."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor

from sennit.core.torch_private import tree_leaves
from sennit.engine.step import Step


def find_non_finite(step: Step, evaluate: Callable[[], Any]) -> str:
    """A collective. `evaluate` runs the batch forward."""
    # A pipeline's stage gives NaN for the modules of other stages, so only those with weights here are watched.
    owners = {weight.slots[0][0] for weight in step.blueprint.weights if weight.held and weight.is_parameter}
    found: list[tuple[int, str]] = []

    def look(place: int, path: str, _module: Any, _inputs: Any, output: Any) -> None:
        tensors = (each for each in tree_leaves(output) if type(each) is Tensor and each.is_floating_point())
        if not found and not all(each.isfinite().all() for each in tensors):
            found.append((place, path))

    with ExitStack() as hooks:
        for place, (path, module) in enumerate(step.model.named_modules()):
            if module in owners:
                hooks.enter_context(module.register_forward_hook(partial(look, place, path or "the model")))
        loss = evaluate().loss
    outputs, gradients = zip(*step.world.gather_objects((found, step.updater.non_finite)), strict=True)
    if first := min(sum(outputs, []), default=None):
        return f"the first value that is not finite comes out of {first[1]}"
    if not math.isfinite(loss):
        return "the blocks' outputs are finite, but the loss is not"
    # Backward runs from the last weight to the first.
    names = [weight.name for weight in step.blueprint.weights if any(weight.name in each for each in gradients)]
    return f"forward is finite, and the first gradient that is not is that of {names[-1]}" if names else "all is finite"
