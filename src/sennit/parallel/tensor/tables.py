"""Finds the embeddings and heads that can be split by vocabulary."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from sennit.core.randomness import seeded
from sennit.core.weights import Weight
from sennit.core.world import HOST
from sennit.model import traits
from sennit.model.blueprint import Blueprint
from sennit.model.ghost import ParameterReads, SkipProducts, example_inputs, ghost_of
from sennit.model.linear import is_plain_linear
from sennit.model.patches import Patch, wrap_forward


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
    ghost = ghost_of(skeleton, HOST)
    for stock in traits.inner_stock_models(ghost):
        stock.config._attn_implementation = "eager"
    tables: dict[int, Weight] = {}  # By the id of the ghost's parameter.
    read_directly: set[Weight] = set()
    allowed: list[tuple[Weight, Callable[..., Any]]] = []

    @contextmanager
    def allowing(table: Weight, function: Callable[..., Any]) -> Iterator[None]:
        allowed[:] = [(table, function)]
        try:
            yield
        finally:
            allowed.clear()

    def note_read(parameter: nn.Parameter, function: Callable[..., Any]) -> None:
        if (table := tables.get(id(parameter))) and (table, function) not in allowed:
            read_directly.add(table)

    for table, *biases in sets:
        tables |= {id(ghost.get_parameter(weight.name)): table for weight in (table, *biases)}
        # The lookup or product in the table's own module is the one use that can be sharded.
        for module in {ghost.get_submodule(name.rpartition(".")[0]) for name in table.names}:
            function = F.embedding if isinstance(module, nn.Embedding) else F.linear
            wrap_forward(module, Patch.CALLER, allowing(table, function))
    inputs, has_run = example_inputs(ghost), False
    for labels in ({}, {"labels": next(iter(inputs.values()))}):
        # The inputs are a guess, which the model may refuse in any way. Every rank must reach the same verdict.
        with suppress(Exception), seeded(0, HOST), torch.no_grad(), SkipProducts(), ParameterReads(note_read):
            ghost(**inputs | labels)
            has_run = True
    whole = [table for table, *_ in sets if table in read_directly or not has_run]
    cause = "the model reads it directly" if has_run else "the model does not run on token ids alone, to show its uses"
    return dict.fromkeys(whole, cause)
