"""Cuts a model into stages from a trace of a weightless copy, and says which weights each stage holds."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from sennit.core.groups import Groups
from sennit.core.weights import Holding, Weight, list_weights
from sennit.core.world import HOST
from sennit.errors import ModelError
from sennit.model.structure import find_experts
from sennit.options import Options
from sennit.parallel.pipeline.cut import Cut
from sennit.parallel.pipeline.stage import StagePass
from sennit.probe.dataflow import Flow
from sennit.probe.ghost import example_inputs
from sennit.probe.rule import attempt
from sennit.probe.stages import StageProbe


class ModelTrace:
    """A trace of the model, which serves any cut."""

    def __init__(self, skeleton: nn.Module, example: Mapping[str, Any] | None) -> None:
        self.skeleton = skeleton
        self.probe = StageProbe(skeleton, HOST, torch.float32)
        self.inputs = example_inputs(skeleton) if example is None else example
        self.flow = attempt(self.probe.trace, self.inputs, training=True).require(
            f"{type(skeleton).__name__} does not run on {list(self.inputs)}, so its stages cannot be found",
            "Pass a small batch that it takes as example=, or use pp=1.",
        )


class PipelinePlan:
    """Made before any collective. Refuses a model that cannot be cut."""

    def __init__(self, trace: ModelTrace, options: Options) -> None:
        self._trace = trace
        skeleton = trace.skeleton
        flow = trace.flow
        if not flow.outputs:
            name = type(skeleton).__name__
            raise ModelError(f"pp={options.pp}, but {name} runs no list of layers. Keep them in an nn.ModuleList.")
        self.ranks = options.pp
        self.cut = Cut(flow, options.stages, options.cut)
        for path in find_experts(skeleton):
            if not self._stages_around(path):
                raise ModelError(f"The experts {path} are in none of the layers that are cut into stages. Use pp=1.")
        self._users = self.cut.parameter_users(flow)
        self.holders = {weight.name: self._find_holders(weight) for weight in list_weights(skeleton)}
        """By a weight's name: the pipeline ranks that hold it."""

    def rehearse(self) -> "PipelinePlan":
        """Refuses a cut where the model's code before a stage needs values that the stage will not have."""
        for mine in self.cut.stages[1:]:
            stage = StagePass(torch.zeros(1), self._trace.flow.outputs, mine, {}, [], lambda _: nullcontext())
            verdict = self._trace.probe.runs_as_stage(self._trace.inputs, stage.call_block)
            verdict.require(f"{self.cut.blocks[mine.start]} cannot start a stage", "Give another cut, or use pp=1.")
        return self

    def shard(self, weights: Sequence[Weight], groups: Groups) -> None:
        """A weight that several stages hold, such as a tied embedding, gets the sum of their gradients."""
        for weight in weights:
            group = groups.among_stages(self.holders[weight.name])
            if groups.layout.stage(groups.rank) in self.holders[weight.name]:
                weight.replicate_over(group, summed=True)
            else:
                weight.holding = Holding.ABSENT

    def is_in_blocks(self, weight: Weight) -> bool:
        return all(map(self._stages_around, weight.names))

    def running_on(self, rank: int, model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
        stages = {model.get_submodule(path): self.cut.stage_of[path] for path in self.cut.blocks}
        return [block for block in blocks if stages.get(block, rank) % self.ranks == rank]

    def check(self, flow: Flow) -> None:
        """For a kind of batch that the model was not cut with."""
        self.cut.check(flow)
        for name, stages in self.cut.parameter_users(flow).items():
            if not {stage % self.ranks for stage in stages} <= set(self.holders[name]):
                raise ModelError(f"With this batch, a stage needs {name} and lacks it. Pass one like it as example=.")

    def _find_holders(self, weight: Weight) -> tuple[int, ...]:
        stages = self._users.get(weight.name, set()).union(*map(self._stages_around, weight.names))
        # A weight that the trace did not see in use may be needed by any stage, so all hold it.
        return tuple(sorted({stage % self.ranks for stage in stages} or range(self.ranks)))

    def _stages_around(self, path: str) -> set[int]:
        parts = path.split(".")
        parents = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
        return {self.cut.stage_of[parent] for parent in parents if parent in self.cut.stage_of}
