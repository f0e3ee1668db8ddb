"""A model as a row of pieces: what comes before the blocks, each block, and what comes after."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from sennit.engine.balancing import Balancing
from sennit.engine.experts import expert_layouts
from sennit.engine.splitting import Splits, find_pairings, first_proposals
from sennit.engine.staging import Staging, Survey
from sennit.engine.structure import check_model, find_block_lists
from sennit.errors import ModelError
from sennit.hf.lora import adopt
from sennit.hf.precision import mark_exceptions
from sennit.layout import Layout, even_share
from sennit.moe.sharded import find_experts
from sennit.options import Options
from sennit.pipeline.cut import Cut
from sennit.plan.activations import OUTSIDE, Kept, measure
from sennit.plan.task import Task
from sennit.tensor.plan import is_within
from sennit.tensor.vocabulary import Split as Vocabulary
from sennit.weights import Weight, list_weights, weights_in
from sennit.world import Group
from sennit.zero.storage import DTYPES


class ExpertShape(NamedTuple):
    number: int
    choices: int
    hidden: int
    first: int
    """The width of the first product."""


@dataclass(eq=False)
class Piece:
    """Blocks that are alike are one object, so that what is worked out for one serves all."""

    weights: list[Weight]
    kept: Kept
    experts: ExpertShape | None = None
    split_modules: int = 0
    is_block: bool = True
    found: dict[Any, Any] = field(default_factory=dict)
    """Results that are known already."""


class Anatomy:
    def __init__(self, given: Any, task: Task, options: Options, stored: torch.dtype) -> None:
        """`stored` is the type of the weights in the model's files."""
        model: Any = adopt(given).model
        self.model, self.dtype = model, DTYPES[options.precision]
        self._weights = weights = list_weights(model)
        mark_exceptions(model, weights, self.dtype)
        self.couples_rows = Balancing(model, weights, options).couples_rows
        for weight in (weight for weight in weights if weight.is_parameter):
            weight.dtype = stored
        experts: dict[str, Any] = find_experts(model)
        self.in_experts = {weight for layer in experts.values() for weight in weights_in(layer, weights)}
        self.most_ep = min((len(layer.down_proj) for layer in experts.values()), default=1)
        ends = model.get_input_embeddings(), model.get_output_embeddings()
        self.tables = {weight for weight in weights if any(module in ends for module, _ in weight.slots)}
        self.words, self.hidden = ends[0].weight.shape
        self._pairings = find_pairings(model)
        self._slices: dict[int, dict[str, Any]] = {1: {}}
        self._ranks: dict[Any, list[list[Piece]]] = {}
        self._kinds: dict[Any, dict[int, Counter[Piece]]] = {}
        self._staged: set[Any] = set()

        paths = {module: path for path, module in model.named_modules()}
        roots = [p.root for p in self._pairings if not any(is_within(path, p.root) for path in experts)]
        listed = [paths[block] for blocks in find_block_lists(model) for block in blocks]
        try:
            kept = measure(model, listed, roots, task.seq_len, self.dtype, task.device)
        except Exception as error:  # The model's own code can raise anything.
            raise ModelError(f"{type(model).__name__} does not run on token ids alone ({error!r}).") from error
        outside, alike = kept.pop(OUTSIDE), dict[Any, Piece]()
        self.blocks: list[Piece] = []
        taken: set[Weight] = set()
        for path, its_kept in kept.items():
            own = weights_in(model.get_submodule(path), weights)
            taken.update(own)
            layer: Any = next((layer for inner, layer in experts.items() if is_within(inner, path)), None)
            shape = None if layer is None else _shape_of(layer, its_kept.choices)
            piece = Piece(own, its_kept, shape, sum(is_within(root, path) for root in roots))
            kind = its_kept, *((weight.name.removeprefix(path), weight.shape, weight.trainable) for weight in own)
            self.blocks.append(alike.setdefault(kind, piece))
        first = min(map(weights.index, self.blocks[0].weights), default=0) if self.blocks else 0
        self.start = Piece([w for w in weights[:first] if w not in taken], Kept(0, 0, 0, 0), is_block=False)
        self.tied = [weight for weight in self.start.weights if len(weight.names) > 1]
        self.end = Piece([w for w in weights[first:] if w not in taken] + self.tied, outside, is_block=False)
        self._untied_start = replace(
            self.start, weights=[w for w in self.start.weights if w not in self.tied], found={}
        )

    def ranks(self, options: Options) -> list[list[Piece]]:
        """The pieces on each rank of a pipeline."""
        if options.pp == 1:
            return [[self._untied_start, *self.blocks, self.end]]
        if (key := (options.pp, options.stages, options.cut)) not in self._ranks:
            cut, pp = Cut(self._survey.flow, options.stages, options.cut).stages, options.pp
            ranks = self._ranks[key] = [[self.blocks[at] for run in cut[rank::pp] for at in run] for rank in range(pp)]
            ranks[0].insert(0, self.start)
            ranks[-1].append(self.end)
        return self._ranks[key]

    def kinds_of_ranks(self, options: Options) -> dict[int, Counter[Piece]]:
        """Of ranks that hold the same, the earliest, which has the most micro-batches waiting."""
        if (key := (options.pp, options.stages, options.cut)) not in self._kinds:
            ranks = self.ranks(options)
            self._kinds[key] = {ranks.index(pieces): Counter(pieces) for pieces in ranks}
        return self._kinds[key]

    def part(self, weight: Weight, layout: Layout) -> Weight:
        """The record that the engine would make on the first rank of a stage, which has the most experts."""
        region, replicas = weight.region, layout.dp
        if weight in self.in_experts:
            region, replicas = region.keep(0, even_share(weight.shape[0], layout.ep, 0)), layout.size("replica")
        elif weight in self.tables:
            region = region.keep(0, Vocabulary(weight.shape[0], Group(layout.tp)).run_of(0))
        elif weight.name in self.slices(layout.tp):
            dim, cut = self.slices(layout.tp)[weight.name]
            region = region.keep(dim, *cut.runs(0, layout.tp))
        return replace(weight, region=region, replicas=Group(replicas))

    def slices(self, tp: int) -> dict[str, Any]:
        if tp not in self._slices:
            self._slices[tp] = Splits(first_proposals(self.model, self._pairings, tp)).slices
        return self._slices[tp]

    def check(self, layout: Layout, options: Options) -> None:
        """The checks of `parallelize` that `ranks` and `slices` have not made. They are slow."""
        check_model(self.model, self._weights, layout)
        expert_layouts(self.model, layout)
        if options.pp > 1 and (key := (options.stages, options.cut)) not in self._staged:
            Staging(self._survey, options)
            self._staged.add(key)

    @cached_property
    def _survey(self) -> Survey:
        return Survey(self.model, None)


def _shape_of(layer: Any, choices: int) -> ExpertShape:
    count, first, hidden = (layer.gate_up_proj if layer.has_gate else layer.up_proj).shape
    return ExpertShape(count, choices, *((first, hidden) if layer.is_transposed else (hidden, first)))
