"""What a loss is given, and what it must return.

A loss returns the sum over one micro-batch, never a mean. The engine divides that once, by the whole batch's count, and
after that gradients are only summed. This is why the result does not depend on how the batch was cut.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sennit.batching.agreement import CheckedBatch
from sennit.batching.batch import Batch
from sennit.batching.micro_batches import MicroBatch, RankBatch
from sennit.batching.packed import next_labels
from sennit.core.collectives import reduce_from
from sennit.core.torch_private import tree_leaves
from sennit.errors import DataError, ModelError
from sennit.model.documents.documents import Documents
from sennit.routing.recorder import Routing


@dataclass(frozen=True)
class PassContext:
    """One pass: a micro-batch on this rank."""

    micro_batch: MicroBatch
    """As the user gave it, and where the user put it."""
    tokens: Batch
    """What this rank has run of it, on the device: without needless padding, and without other ranks' tokens."""
    documents: Documents | None
    routing: Routing
    device: torch.device

    def whole_rows(self, own_tokens: Tensor) -> Tensor:
        """Under `cp`, a collective that adds the other ranks' tokens."""
        return self.documents.gather(own_tokens) if self.documents else own_tokens

    def by_label(self, losses: Tensor) -> Tensor:
        """[rows, columns], from a loss for each of `tokens`. A token that rows share appears in each of them."""
        tree = self.micro_batch.tree
        return tree.by_label(self.whole_rows(losses)) if tree else self.whole_rows(losses)

    def sum_over_labels(self, losses: Tensor) -> Tensor:
        """The sum of `by_label`."""
        return self.sum_over_rows((losses * self.tokens["labelled_tokens"] if self.micro_batch.tree else losses).sum())

    def sum_over_rows(self, own_sum: Tensor) -> Tensor:
        """Likewise, for a sum over this rank's tokens."""
        return reduce_from(self.routing.peers, own_sum)


class LossSums(NamedTuple):
    loss: Tensor
    """The same on all ranks that share out the micro-batch's rows."""
    reported: Mapping[str, Any] = {}
    """Other sums, by name, for `Report.sums`."""


class Loss(ABC):
    """By default a loss reads logits that may be lazy, and finds each token's target in `tokens["shift_labels"]`."""

    gives_labels = False
    """Whether the model is called with the labels, and so computes its own loss."""
    reads_output = False
    """Whether the user sees the model's output. All of it is then computed, for the padding too."""
    reads_router_logits = False
    always_balances = False
    """Whether Mixtral's balance term is added even if the model's config does not turn it on."""
    reports_sums = False
    adds_up_over_rows = False
    """Whether the loss of several rows is known to be the sum of their losses. If not, a trial has to show it."""
    takes_trees = False
    """Whether it reads its losses through `PassContext`'s `by_label` or `sum_over_labels`, so that rows may share."""

    def may_share(self) -> bool:
        """Asked only of a loss that takes trees, and only once rows have something in common."""
        return True

    def check(self, checked: CheckedBatch) -> None:
        """Raises, on every rank, for a batch that this loss cannot be taken of."""
        rows = checked.first_rows
        if rows is not None and rows.get("labels") is None:
            raise DataError(f"The batch has no labels, only {list(rows)}. Add them, with -100 for tokens to leave out.")

    def for_batch(self, batch: RankBatch) -> "Loss":
        """The loss for this batch's passes, with whatever has to be computed before them. A collective."""
        return self

    def with_targets(self, tokens: Batch, micro_batch: MicroBatch) -> Batch:
        """Sees whole rows, before other ranks' tokens are cut off."""
        return {**tokens, "shift_labels": next_labels(tokens)}

    def model_keywords(self, micro_batch: MicroBatch) -> dict[str, Any]:
        """What the model is called with beside the batch."""
        return {}

    @abstractmethod
    def __call__(self, output: Any, context: PassContext) -> LossSums:
        """`output` is the model's."""


def first_output(output: Any) -> Tensor:
    """The first tensor that has rows: not a loss."""
    is_record = hasattr(output, "__dict__") and not isinstance(output, Tensor | Mapping | tuple)
    for leaf in tree_leaves(vars(output) if is_record else output):
        if isinstance(leaf, Tensor) and leaf.ndim > 0:
            return leaf
    raise ModelError("The model returned no tensor with a row for each row of the batch. Return its logits.")
