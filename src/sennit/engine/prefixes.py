"""Decides which micro-batches run as a tree, with the tokens that their documents have in common computed once.

Ranks that work on one micro-batch together see the same rows, and so decide alike. Other ranks need not agree.
"""

import math
from dataclasses import replace

from sennit.batching.batch import Batch
from sennit.batching.inputs import ModelInputs
from sennit.batching.micro_batches import MicroBatch, RankBatch
from sennit.batching.padding import LENGTH_STEP
from sennit.batching.prefixes import Prefixes
from sennit.losses.base import Loss
from sennit.options import Options
from sennit.parallel.blueprint import Blueprint
from sennit.probe.prefixes import PrefixTrials

LENGTHS_IN_AN_OCTAVE = 8
"""Where each new length needs a new graph or schedule, a tree is padded to one of so many."""


class PrefixSharing:
    def __init__(self, blueprint: Blueprint, options: Options, inputs: ModelInputs) -> None:
        self.is_on = options.share_prefixes and blueprint.documents.applies
        self.trials = PrefixTrials(blueprint.model, blueprint.skeleton, blueprint.documents)
        self._blueprint = blueprint
        self._options = options
        self._inputs = inputs

    def may_share(self) -> bool:
        # transformers' own checkpointing, if turned on since, would run a block again without knowing of the tree.
        is_checkpointed = any(getattr(block, "gradient_checkpointing", False) for block in self._blueprint.blocks)
        return self.is_on and not is_checkpointed and self.trials.obstacle() is None

    def with_trees(self, batch: RankBatch, loss: Loss) -> RankBatch:
        if not (self.is_on and loss.takes_trees):
            return batch
        found = [Prefixes(self._inputs.select(micro_batch.inputs)) for micro_batch in batch.micro_batches]
        if not (any(prefixes.saved for prefixes in found) and self.may_share() and loss.may_share()):
            return batch
        return replace(batch, micro_batches=list(map(self._with_tree, batch.micro_batches, found)))

    def work_of(self, rows: Batch) -> tuple[int, int]:
        """The tokens that a pass on these rows would compute, and those that it would save."""
        prefixes = Prefixes(self._inputs.select(rows))
        return prefixes.tokens - prefixes.saved, prefixes.saved

    def _with_tree(self, micro_batch: MicroBatch, prefixes: Prefixes) -> MicroBatch:
        if not prefixes.saved:
            return micro_batch
        step = LENGTH_STEP
        if self._options.compile or self._options.pp > 1:
            octave = 1 << (prefixes.tokens - prefixes.saved).bit_length() - 1
            step = max(step, octave // LENGTHS_IN_AN_OCTAVE)
        return replace(micro_batch, tree=prefixes.tree(math.lcm(step, self._options.cp)))
