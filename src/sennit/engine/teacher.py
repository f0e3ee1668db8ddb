"""Another engine, as the teacher of a distillation."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from sennit.batching.agreement import CheckedBatch
from sennit.batching.batch import Batch
from sennit.batching.micro_batches import RankBatch
from sennit.core.layout import Layout
from sennit.engine.step import Step
from sennit.errors import LayoutError, ModelError
from sennit.losses.per_token import Logits
from sennit.losses.readouts import TeacherLogits
from sennit.model import traits
from sennit.parallel.blueprint import Blueprint


@dataclass(frozen=True)
class EngineTeacher:
    step: Step

    def check(self, checked: CheckedBatch) -> None:
        self.step.checker.check(_without_routes(checked.batch), checked.local)

    def may_share(self) -> bool:
        with self.step.without_gradients():
            return self.step.prefixes.may_share()

    def logits(self, batch: RankBatch) -> Mapping[int, Logits]:
        """A filler's are there too, since the student's filler joins the same collectives."""
        own = [replace(micro_batch, inputs=_without_routes(micro_batch.inputs)) for micro_batch in batch.micro_batches]
        readout = TeacherLogits(copies_head=self.step.options.zero == 3)
        with self.step.without_gradients():
            self.step.run_passes(replace(batch, micro_batches=own), readout)
        return readout.results


def check_teacher(teacher: Step, student: Blueprint, layout: Layout) -> None:
    if replace(teacher.parallel.groups.layout, ep=1) != replace(layout, ep=1):
        raise LayoutError("The teacher and the student must have the same tp, pp, cp and order. Only ep may differ.")
    models: Any = student.skeleton, teacher.blueprint.skeleton
    if not all(map(traits.is_stock_language_model, models)):
        raise ModelError("Distillation needs two of transformers' own causal language models. For others, use loss_fn.")
    ours, theirs = (len(model.get_output_embeddings().weight) for model in models)
    if ours != theirs:
        raise ModelError(
            f"The teacher has a vocabulary of {theirs:,}, and the student one of {ours:,}. If only spare rows differ, "
            "call resize_token_embeddings on the smaller. Otherwise choose a teacher with the same tokenizer."
        )


def _without_routes(batch: Batch) -> Batch:
    """The teacher's own routers choose. `routed_experts` are the student's."""
    return {key: value for key, value in batch.items() if key != "routed_experts"}
