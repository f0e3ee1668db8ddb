"""Finds the embeddings and heads that can be split by vocabulary."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sennit.core.weights import Weight
from sennit.model import traits
from sennit.model.blueprint import Blueprint
from sennit.model.ghost import ParameterReads, example_inputs, ghost_of, skipping_products
from sennit.model.linear import is_plain_linear
from sennit.model.patches import Forward, Patch, wrap_forward


def find_ends(model: nn.Module, getter: str) -> list[Any]:
    found = []
    for stock in traits.inner_stock_models(model):
        with suppress(NotImplementedError, AttributeError):
            found.append(getattr(stock, getter)())
    return [module for module in found if isinstance(module, nn.Module)]


def find_tables(blueprint: Blueprint, tp: int) -> list[list[Weight]]:
    """Each weight with a row for each token id that could be split, then the biases that would go with it."""
    by_slot = {slot: weight for weight in blueprint.weights for slot in weight.slots}
    ends = [*find_ends(blueprint.model, "get_input_embeddings"), *find_heads(blueprint.model)]
    return [
        [table, *dict.fromkeys(by_slot[user, "bias"] for user, _ in table.slots if (user, "bias") in by_slot)]
        for table in dict.fromkeys(by_slot[end, "weight"] for end in ends if (end, "weight") in by_slot)
        if all(name == "weight" and (isinstance(m, nn.Embedding) or is_plain_linear(m)) for m, name in table.slots)
        and 1 < tp <= table.shape[0]
    ]


def find_heads(model: nn.Module) -> list[Any]:
    return [head for head in find_ends(model, "get_output_embeddings") if is_plain_linear(head)]


def tables_read_directly(skeleton: nn.Module, sets: list[list[Weight]]) -> dict[Weight, str]:
    """Code that reads a split weight itself would take a part for the whole. A trial run shows whether there is any."""
    if not sets:
        return {}
    ghost = ghost_of(skeleton, torch.device("cpu"))
    for stock in traits.inner_stock_models(ghost):
        stock.config._attn_implementation = "eager"
    watch = _Reads()
    for table, *biases in sets:
        users = [ghost.get_submodule(name.rpartition(".")[0]) for name in table.names]
        watch.follow(table, [ghost.get_parameter(weight.name) for weight in (table, *biases)], users)
    inputs, has_run = example_inputs(ghost), False
    for labels in ({}, {"labels": next(iter(inputs.values()))}):
        # The inputs are a guess, which the model may refuse in any way. Every rank must reach the same verdict.
        with suppress(Exception), torch.random.fork_rng(devices=[]), torch.no_grad(), skipping_products(), watch:
            torch.default_generator.manual_seed(0)
            ghost(**inputs | labels)
            has_run = True
    whole = [table for table, *_ in sets if table in watch.read_directly or not has_run]
    cause = "the model reads it directly" if has_run else "the model does not run on token ids alone, to show its uses"
    return dict.fromkeys(whole, cause)


class _Reads(ParameterReads):
    """Notes the tables that are used for anything but the lookups and products of their own modules."""

    def __init__(self) -> None:
        super().__init__(self._note_read)
        self.read_directly: set[Weight] = set()
        self._tables: dict[int, Weight] = {}
        self._allowed: tuple[Weight, Callable[..., Any]] | None = None

    def follow(self, table: Weight, tensors: list[nn.Parameter], users: list[nn.Module]) -> None:
        self._tables |= {id(tensor): table for tensor in tensors}
        for module in set(users):
            wrap_forward(module, Patch.CALLER, partial(self._marked, module, table))

    def _marked(self, module: nn.Module, table: Weight, own_forward: Forward) -> Forward:
        def forward(*args: Any, **kwargs: Any) -> Any:
            self._allowed = (table, F.embedding if isinstance(module, nn.Embedding) else F.linear)
            try:
                return own_forward(*args, **kwargs)
            finally:
                self._allowed = None

        return forward

    def _note_read(self, parameter: nn.Parameter, func: Callable[..., Any]) -> None:
        if (table := self._tables.get(id(parameter))) and (table, func) != self._allowed:
            self.read_directly.add(table)
