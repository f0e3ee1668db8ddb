"""Works out, in host memory, what this rank runs of a micro-batch: no needless padding, and no other rank's tokens."""

import logging
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from sennit.batching.batch import Batch
from sennit.batching.inputs import ModelInputs
from sennit.batching.micro_batches import MicroBatch
from sennit.batching.padding import most_labels, needed_tokens, trimmed
from sennit.engine.documents import DocumentMode
from sennit.losses.base import Loss
from sennit.model import traits
from sennit.model.documents.documents import Documents
from sennit.model.documents.tree import PrefixTree
from sennit.options import Options
from sennit.parallel.blueprint import Blueprint
from sennit.probe.padding import ignores_padding
from sennit.probe.rope import is_shown_to_follow_length

log = logging.getLogger("sennit")


@dataclass(frozen=True)
class PassInputs:
    micro_batch: MicroBatch
    tokens: Batch
    """The parts that the model and the loss need, for this rank's columns."""
    documents: Documents | None
    """None if the model's own attention serves."""
    is_needed: Tensor | None
    """[rows, columns], false for padding that goes to no expert. None if there is none."""
    most_labels: int | None
    """A bound on the tokens that the loss counts, if one is known."""


class PassPreparer:
    def __init__(self, blueprint: Blueprint, options: Options, inputs: ModelInputs, documents: DocumentMode) -> None:
        self._blueprint = blueprint
        self._inputs = inputs
        self._documents = documents
        self._is_stock = traits.is_stock_language_model(blueprint.skeleton)
        # Rows of other lengths would each need a new graph or schedule, or would get other RoPE angles.
        self.trims_rows = not (options.compile or options.pp > 1 or blueprint.length_dependent_ropes)

    def prepare(self, micro_batch: MicroBatch, loss: Loss) -> PassInputs:
        tokens: Batch = self._inputs.select(micro_batch.inputs)
        if micro_batch.tree:
            return self._prepare_tree(micro_batch, micro_batch.tree, tokens)
        # transformers' own checkpointing, if turned on since, would run a block again without knowing of the padding.
        is_checkpointed = any(getattr(block, "gradient_checkpointing", False) for block in self._blueprint.blocks)
        only_labels_count = self._is_stock and not loss.reads_output and not is_checkpointed

        is_needed = needed_tokens(tokens) if only_labels_count else None
        if is_needed is not None and not self._may_skip_padding:
            is_needed = None
        if is_needed is not None and self.trims_rows:
            tokens, is_needed = trimmed(tokens, is_needed)

        documents = self._documents.documents_of(tokens, reads_padding=loss.reads_output)
        tokens = loss.with_targets(tokens, micro_batch)
        if documents:
            tokens = documents.share(tokens)
            is_needed = documents.own_columns(is_needed, False)
        return PassInputs(micro_batch, tokens, documents, is_needed, most_labels(tokens) if only_labels_count else None)

    def _prepare_tree(self, micro_batch: MicroBatch, tree: PrefixTree, rows: Batch) -> PassInputs:
        documents = self._documents.of_tree(tree)
        is_needed = (torch.arange(tree.length) <= tree.places.max())[None]
        tokens = documents.share(tree.inputs(rows))
        return PassInputs(micro_batch, tokens, documents, documents.own_columns(is_needed, False), most_labels(tokens))

    @cached_property
    def _may_skip_padding(self) -> bool:
        # With such a RoPE the trial would see the length, and not the padding. Rows keep their length then anyway.
        if is_shown_to_follow_length(self._blueprint.skeleton):
            return True
        verdict = ignores_padding(self._blueprint.skeleton)
        name = type(self._blueprint.model).__name__
        if verdict.crashed:
            log.warning("All padding is computed, since %s cannot be shown to ignore it: %s.", name, verdict.reason)
        elif not verdict:
            log.warning(
                "%s gives a row another result when it is padded on the right, and so it does here. To learn what "
                "inference needs, pad on the left, or use rows with no padding.",
                name,
            )
        return bool(verdict)
