"""Refuses a model whose rows cannot be shared out. Context parallelism cuts no weight."""

from collections.abc import Sequence

from sennit.core.groups import Groups
from sennit.core.weights import Weight
from sennit.errors import ModelError
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.context.apply import ContextParallel
from sennit.probe.rule import Verdict


class ContextPlan:
    def __init__(self, blueprint: Blueprint, cp: int) -> None:
        self._documents = blueprint.documents
        if cp > 1 and not (verdict := self.sharing()):
            name = type(blueprint.skeleton).__name__
            raise ModelError(f"cp={cp} cannot share out the rows of {name}: {verdict.reason}. Use cp=1.")

    def sharing(self) -> Verdict[None]:
        return self._documents.sharing(ContextParallel)

    def shard(self, weights: Sequence[Weight], groups: Groups) -> None:
        """Ranks with other tokens of the same rows are more replicas for ZeRO."""
        for weight in weights:
            weight.replicas = groups.along("dp_cp")
