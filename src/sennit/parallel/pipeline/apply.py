"""Takes a rank's micro-batches through its stages of a pipeline."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from sennit.core.torch_private import tree_leaves
from sennit.core.world import World
from sennit.model.block_calls import BlockCalls
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.pipeline.plan import PipelinePlan
from sennit.parallel.pipeline.schedule import Scheduler
from sennit.parallel.pipeline.stage import Seeding, StagePass
from sennit.probe.dataflow import Flow, Output
from sennit.probe.stages import StageProbe, signature

KEPT_SHAPES = 64


class Pass(NamedTuple):
    """What a pipeline needs of one micro-batch."""

    inputs: Mapping[str, Any]
    forward: Callable[[StagePass], Any]
    """Runs the model as that stage. Returns the message for the next stage or, on the last, the loss."""
    seeding: Seeding


class PipelineParallel:
    def __init__(self, plan: PipelinePlan, blueprint: Blueprint, scheduler: Scheduler, world: World) -> None:
        self.scheduler = scheduler
        self._plan = plan
        self._model = blueprint.model
        self._world = world
        self._probe = StageProbe(blueprint.skeleton, world.device, blueprint.dtype)
        self._blocks = BlockCalls(blueprint.model, plan.cut.blocks)
        self._flows: dict[Any, Flow] = {}
        self._outputs: dict[Any, dict[str, Any]] = {}

    def run(
        self, passes: Sequence[Pass], width: int, scale: float | None, before_backward: Callable[[bool], None]
    ) -> None:
        """`width` sums for the balance terms travel with each pass. With a loss `scale`, backward runs too."""
        with self._world.together():
            flows, outputs = zip(*(self._look_at(each.inputs) for each in passes), strict=True)
        cut = self._plan.cut
        keys = cut.messages(flows[0])
        # Micro-batches may differ in size and a schedule's buffers cannot, so each tensor travels flat and padded.
        messages = [
            (
                (width, torch.float32),
                *((max(_like(each, key).numel() for each in outputs), _like(outputs[0], key).dtype) for key in sent),
            )
            for sent in keys[:-1]
        ]
        failures = []

        def forward(stage: int, place: int, received: Sequence[torch.Tensor]) -> Any:
            carried, *flat = received or [torch.zeros(width, device=self._world.device, requires_grad=True)]
            likes = {key: _like(outputs[place], key) for key in keys[stage - 1]}
            known = {
                key: row[: like.numel()].view(like.shape) for (key, like), row in zip(likes.items(), flat, strict=True)
            }
            here = StagePass(carried, outputs[place], cut.stages[stage], known, keys[stage], passes[place].seeding)
            with self._blocks.handled_by(here.call_block):
                result = passes[place].forward(here)
            if here.failure:
                failures.append(here.failure)
            if here.is_last:
                return result.float().reshape(1) * (scale or 1)
            rows = zip(result, messages[stage], strict=True)
            return tuple(F.pad(tensor.flatten(), (0, length - tensor.numel())) for tensor, (length, _) in rows)

        backwards_left = iter(reversed(range(len(passes) * len(keys) // self._plan.ranks)))
        on_backward = None if scale is None else lambda: before_backward(next(backwards_left) == 0)
        self.scheduler.run(len(passes), messages, forward, on_backward)
        with self._world.together():
            if failures:
                raise failures[0]

    def _look_at(self, inputs: Mapping[str, Any]) -> tuple[Flow, dict[str, Any]]:
        """What flows between the blocks for this kind of input, and in which shapes for this size of it."""
        training = self._model.training
        kind, size = ((training, *inputs, signature(inputs, sizes)) for sizes in (False, True))
        if kind not in self._flows:
            flow = self._probe.trace(inputs, training)
            self._plan.check(flow)
            self._flows[kind] = flow
            self._outputs[size] = flow.outputs
        outputs = self._outputs.pop(size, None) or self._probe.outputs(inputs, training, self._flows[kind])
        self._outputs[size] = outputs
        if len(self._outputs) > KEPT_SHAPES:
            del self._outputs[next(iter(self._outputs))]
        return self._flows[kind], outputs


def _like(outputs: dict[str, Any], key: Output) -> torch.Tensor:
    return tree_leaves(outputs[key.block])[key.place]
