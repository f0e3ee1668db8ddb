"""Splits a model's embedding and head by vocabulary, and fuses the head with the loss."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sennit.engine.ghost import ParameterReads, example_inputs, ghost_of, skipping_products
from sennit.engine.structure import find_block_lists
from sennit.hf import traits
from sennit.tensor.logits import lazy_logits
from sennit.tensor.vocabulary import Split, split_lookups
from sennit.weights import Weight, skeleton_of
from sennit.world import Group

log = logging.getLogger("sennit")


class Vocabulary:
    def __init__(self, model: nn.Module, weights: list[Weight], group: Group) -> None:
        self.weights: set[Weight] = set()
        """Those that are split."""
        self._is_fusing = False
        by_slot = {slot: weight for weight in weights for slot in weight.slots}
        heads = [head for head in _ends(model, "get_output_embeddings") if _is_plain_linear(head)]
        ends = [*_ends(model, "get_input_embeddings"), *heads]
        tables = dict.fromkeys(by_slot[end, "weight"] for end in ends if (end, "weight") in by_slot)
        # A table, then the biases that have to be split along with it.
        sets = [
            [table, *dict.fromkeys(by_slot[user, "bias"] for user, _ in table.slots if (user, "bias") in by_slot)]
            for table in tables
            if all(name == "weight" and (isinstance(m, nn.Embedding) or _is_plain_linear(m)) for m, name in table.slots)
            and 1 < group.size <= table.shape[0]
        ]
        splits = {head: Split(len(head.weight), Group()) for head in heads}
        for table, *biases in _used_only_by_their_modules(model, sets, warn=group.index == 0):
            split = Split(table.shape[0], group)
            splits |= {module: split for module, _ in table.slots}
            for weight in (table, *biases):
                weight.narrow(0, split.words.held)
                self.weights.add(weight)
        # ZeRO frees a block's weights when the block returns, which is before the loss would need them.
        in_blocks = {module for blocks in find_block_lists(model) for block in blocks for module in block.modules()}
        for module, split in splits.items():
            if isinstance(module, nn.Embedding):
                split_lookups(module, split)
            else:
                self._take_over_head(module, split, may_fuse=module not in in_blocks)

    @contextmanager
    def fusing(self) -> Iterator[None]:
        """Within it the head gives lazy logits, which must be used before the pass ends."""
        self._is_fusing = True
        try:
            yield
        finally:
            self._is_fusing = False

    def _take_over_head(self, head: Any, split: Split, may_fuse: bool) -> None:
        def forward(input: Tensor) -> Tensor:
            if self._is_fusing and may_fuse:
                return lazy_logits(input, head.weight, head.bias, split)
            return split.logits(input, head.weight, head.bias)

        head.forward = forward


def _ends(model: nn.Module, getter: str) -> list[Any]:
    found = []
    for stock in traits.inner_stock_models(model):
        with suppress(NotImplementedError, AttributeError):
            found.append(getattr(stock, getter)())
    return [module for module in found if isinstance(module, nn.Module)]


def _is_plain_linear(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is nn.Linear.forward and "weight" in module._parameters


def _used_only_by_their_modules(model: nn.Module, sets: list[list[Weight]], warn: bool) -> list[list[Weight]]:
    """Code that reads a split weight itself would take a part for the whole. A trial run shows whether there is any."""
    if not sets:
        return []
    ghost = ghost_of(skeleton_of(model), torch.device("cpu"))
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
    for table in whole if warn else []:
        log.warning("%s stays whole on each TP rank: %s.", table.name, cause)
    return [weights for weights in sets if weights[0] not in whole]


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
            vars(module)["forward"] = self._marked(module, table)

    def _marked(self, module: nn.Module, table: Weight) -> Callable[..., Any]:
        own_forward = module.forward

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
