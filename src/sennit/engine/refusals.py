"""Refuses what a user can do to a model that the engine would otherwise ignore, or get wrong, in silence."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from sennit.core.torch_private import gradient_hooks
from sennit.core.weights import Weight, weights_in
from sennit.core.world import World
from sennit.errors import ModelError, OptionError
from sennit.model.lora.layers import factor_names
from sennit.options import Options
from sennit.parallel.apply import Parallel
from sennit.parallel.blueprint import Blueprint

END_OF_PASS = -1
OWN_HOOKS = ("sennit.", "torch.distributed.")


def check_parameters(weights: Sequence[Weight]) -> None:
    """Before each backward, and before the model is laid out."""
    for weight in weights:
        if not (weight.is_parameter and weight.slots):
            continue
        parameter = weight.installed
        if weight.held and parameter.requires_grad != weight.trainable:
            raise ModelError(
                f"{weight.name} was {'frozen' if weight.trainable else 'unfrozen'} after parallelize, which has fixed "
                "what trains. Set requires_grad before parallelize, or set its parameter group's lr to 0 for a while."
            )
        if any(not str(getattr(hook, "__module__", "")).startswith(OWN_HOOKS) for hook in gradient_hooks(parameter)):
            raise ModelError(
                f"{weight.name} has a gradient hook, but no rank ever has that parameter's whole gradient to give it. "
                "Remove the hook. To read gradients use engine.full_gradients, and to clip them use clip."
            )


class BlockOrder:
    """Makes sure that all ranks run the same blocks. A block's collectives would otherwise pair up with another's.

    Before each block, and at the end of a pass, the ranks tell each other where they are, in host memory.
    """

    def __init__(self, model: nn.Module, modules: Sequence[nn.Module], world: World) -> None:
        """Make it after FSDP has its hooks, so that these come first."""
        self._world = world
        self._is_in_pass = False
        paths = {module: path for path, module in model.named_modules()}
        self._paths = [paths[module] for module in modules]
        for place, module in enumerate(modules):
            module.register_forward_pre_hook(partial(self._enter, place), prepend=True)

    @contextmanager
    def of_a_pass(self) -> Iterator[None]:
        self._is_in_pass = True
        try:
            yield
        finally:
            self._is_in_pass = False
        self._compare(END_OF_PASS)

    def _enter(self, place: int, *_: Any) -> None:
        # Activation checkpointing calls a block again in backward, where the order is settled.
        if self._is_in_pass:
            self._compare(place)

    def _compare(self, place: int) -> None:
        first, *others = self._world.control.all_gather(torch.tensor([place], device="cpu")).flatten().tolist()
        for rank, other in enumerate(others, start=1):
            if other != first:
                ours, theirs = ("has finished" if at < 0 else f"runs {self._paths[at]}" for at in (first, other))
                raise ModelError(
                    f"Rank 0 {ours} while rank {rank} {theirs}. Ranks exchange a block's weights and gradients, so all "
                    "must run the same blocks. Run every block, and multiply an unwanted one's result by zero."
                )


def guard_block_order(blueprint: Blueprint, parallel: Parallel) -> BlockOrder | None:
    """None where ranks cannot differ: transformers' own code runs every block, and a pipeline has traced them."""
    if type(blueprint.model).__module__.startswith("transformers.") or parallel.pipeline:
        return None
    layout = parallel.groups.layout
    with_collectives = []
    for module in (*blueprint.blocks, *(layer.module for layer in parallel.experts.layers)):
        if layout.ep * layout.tp > 1 or any(weight.gathered_shape for weight in weights_in(module, blueprint.weights)):
            with_collectives.append(module)
    return BlockOrder(blueprint.model, with_collectives, parallel.world) if with_collectives else None


def require_only_adapters_train(blueprint: Blueprint, options: Options) -> None:
    """Only then is the model without its adapters still the base model."""
    updated = blueprint.adapter.updates if blueprint.adapter else ()
    factors = {factor for name in updated for factor in factor_names(name)}
    changing = [weight.name for weight in blueprint.weights if weight.trainable and weight.name not in factors]
    if options.balance == "bias":
        changing.append("the selection bias")
    if changing:
        raise OptionError(
            f"adapters=False cannot give the base model, since {changing[0]} trains too. Lay out a copy of the model "
            "with parallelize(model, None), and ask that."
        )
