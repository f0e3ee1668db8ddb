"""All kinds of parallelism together: what a rank holds of each weight. `sennit plan` and the engine both ask here."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from sennit.core.groups import Groups
from sennit.core.weights import Weight
from sennit.model.blueprint import Blueprint
from sennit.options import Options
from sennit.parallel.expert.plan import ExpertPlan
from sennit.parallel.pipeline.plan import PipelinePlan, Survey
from sennit.parallel.tensor.plan import TensorPlan
from sennit.parallel.zero.plan import ZeroPlan


class Plans(NamedTuple):
    """In the order in which they cut. Each edits only the weights' records."""

    pipeline: PipelinePlan | None
    experts: ExpertPlan
    tensor: TensorPlan
    zero: ZeroPlan

    @classmethod
    def of(cls, blueprint: Blueprint, options: Options, tp_plan: Any, example: Mapping[str, Any] | None) -> "Plans":
        """Refuses what cannot be laid out correctly. It needs no ranks, and leaves the model as it is."""
        experts, tensor = ExpertPlan(blueprint, options), TensorPlan(blueprint, options.tp, tp_plan)
        pipeline = PipelinePlan(Survey(blueprint.skeleton, example), options).rehearse() if options.pp > 1 else None
        return cls(pipeline, experts, tensor, ZeroPlan(options.zero))

    def shard(self, weights: Sequence[Weight], groups: Groups) -> None:
        for weight in weights:
            weight.replicas = groups.along("dp")
        for plan in filter(None, cast(Any, self)):
            plan.shard(weights, groups)
