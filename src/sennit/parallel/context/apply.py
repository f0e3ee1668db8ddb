"""Decides which micro-batches run document by document, and gives each rank its share of their tokens."""

from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

from sennit.core.world import Group
from sennit.errors import DataError
from sennit.model.separation import separates_documents
from sennit.parallel.context.attention import Switch
from sennit.parallel.context.documents import Batch, Documents, is_packed, obstacle
from sennit.parallel.context.plan import ContextPlan
from sennit.parallel.context.runner import Runner


class ContextParallel:
    def __init__(self, plan: ContextPlan, model: Any, group: Group) -> None:
        self.group, self._plan, self._model = group, plan, model
        self._switch = Switch(model)

    def check(self, inputs: Batch) -> None:
        """Refuses a batch that would get a wrong result. `inputs` are its parts that the model takes."""
        if not self._plan.applies or not (self.group.size > 1 or is_packed(inputs)):
            return
        reason = self._obstacle(inputs)
        if reason and self.group.size > 1:
            raise DataError(f"cp={self.group.size} cannot share out this batch: {reason}. Change that, or use cp=1.")
        if reason and self._leaks:
            raise DataError(
                f"position_ids start again within a row, and the documents would leak into each other: {reason}. "
                "Give each document a row of its own."
            )

    def documents_of(self, inputs: Batch, reads_padding: bool) -> Documents | None:
        """None if the model's own attention serves. `reads_padding` says that the outputs at padding may count."""
        if not self._plan.applies:
            return None
        if self.group.size == 1:
            ids = inputs.get("input_ids")
            is_long = not reads_padding and ids is not None and self._plan.takes_over(ids.shape[-1])
            if not (is_long or is_packed(inputs)) or self._obstacle(inputs):
                return None
        return Documents.of(inputs, self.group)

    @property
    def may_mix_padding(self) -> bool:
        return bool(self._plan.findings.mixers or self._plan.findings.cannot_pack)

    def running(self, documents: Documents | None) -> AbstractContextManager[None]:
        return self._runner.running(documents) if documents else nullcontext()

    def _obstacle(self, inputs: Batch) -> str | None:
        if any(vars(module).get("gradient_checkpointing") for module in self._model.modules()):
            return "transformers' gradient checkpointing was turned on after parallelize, in place of recompute=True"
        return obstacle(inputs) or self._plan.findings.cannot_pack

    @cached_property
    def _runner(self) -> Runner:
        return Runner(self._model, self._plan.findings.mixers, self._switch)

    @cached_property
    def _leaks(self) -> bool:
        return separates_documents(self._plan.skeleton) is False
