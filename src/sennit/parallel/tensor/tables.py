"""Finds the embeddings and heads that can be split by vocabulary."""

from contextlib import suppress
from typing import Any

from torch import nn

from sennit.core.weights import Weight
from sennit.model import traits
from sennit.model.linear import is_plain_linear
from sennit.parallel.blueprint import Blueprint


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
