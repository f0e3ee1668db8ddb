"""All kinds of parallelism together: what a rank holds of each weight. `sennit plan` and the engine both ask here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

from torch import nn

from sennit.core.groups import Groups
from sennit.core.weights import Weight, own_parameters, weights_in
from sennit.model import traits
from sennit.options import Options
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.context.plan import ContextPlan
from sennit.parallel.expert.plan import ExpertPlan
from sennit.parallel.pipeline.plan import ModelTrace, PipelinePlan
from sennit.parallel.tensor.plan import TensorPlan
from sennit.parallel.tensor.tables import find_heads
from sennit.parallel.zero.plan import ZeroPlan
from sennit.probe.usage import tables_read_directly


class Plans(NamedTuple):
    """In the order in which they cut. Each edits only the weights' records."""

    context: ContextPlan
    pipeline: PipelinePlan | None
    experts: ExpertPlan
    tensor: TensorPlan
    zero: ZeroPlan

    @classmethod
    def of(
        cls,
        blueprint: Blueprint,
        options: Options,
        tp_plan: Any,
        example: Mapping[str, Any] | None,
        ranks: int = 1,
        may_look_up: bool = False,
    ) -> "Plans":
        """Refuses what cannot be laid out correctly. It needs no ranks, and leaves the model as it is."""
        experts = ExpertPlan(blueprint, options)
        tensor = TensorPlan(blueprint, options.tp, tp_plan)
        pipeline = PipelinePlan(ModelTrace(blueprint.skeleton, example), options).rehearse() if options.pp > 1 else None
        has_replicas = ranks > options.tp * options.pp
        zero = plan_zero(blueprint, options, may_look_up) if has_replicas else plain_zero(blueprint, options)
        return cls(ContextPlan(blueprint, options.cp), pipeline, experts, tensor, zero)

    def shard(self, weights: Sequence[Weight], groups: Groups) -> None:
        for plan in filter(None, cast(Any, self)):
            plan.shard(weights, groups)


def plan_zero(blueprint: Blueprint, options: Options, may_look_up: bool, trials: bool = True) -> ZeroPlan:
    """Finds the embeddings and heads that ZeRO can treat apart from the rest: untied, and read by no other code.

    `may_look_up` says that the run is on CPUs, and that no loss function of the user's could read an embedding.
    """
    model: Any = blueprint.model
    in_blocks = {module for block in blueprint.blocks for module in block.modules()}
    ends = find_heads(model) if options.zero in (1, 2) and "weights" not in options.offload else []
    # A multimodal model may look more tokens up on the ranks that have images.
    if (
        may_look_up
        and options.zero > 0
        and options.tp == 1
        and traits.is_stock_language_model(model)
        and not model.config.sub_configs
    ):
        ends += [
            end for end in [model.get_input_embeddings()] if type(end) is nn.Embedding and "forward" not in vars(end)
        ]
    tables = {end: weights_in(end, blueprint.weights) for end in ends if end not in in_blocks}
    tables = {end: own for end, own in tables.items() if len(own) == len(own_parameters(end)) and own[0].trainable}
    read_directly = tables_read_directly(blueprint.skeleton, list(tables.values())) if trials else {}
    paths = {own[0].name.removesuffix(".weight"): end for end, own in tables.items() if own[0] not in read_directly}
    embeddings = tuple(path for path, end in paths.items() if isinstance(end, nn.Embedding))
    heads = tuple(path for path in paths if path not in embeddings)
    return replace(plain_zero(blueprint, options), looked_up=embeddings, early_heads=heads)


def plain_zero(blueprint: Blueprint, options: Options) -> ZeroPlan:
    blocks = blueprint.blocks if "weights" in options.offload else []
    in_blocks = frozenset(weight.name for block in blocks for weight in weights_in(block, blueprint.weights))
    return ZeroPlan(options.zero, blueprint.dtype, offload=options.offload, in_blocks=in_blocks)
