"""Takes a rank's micro-batches through forward and backward: one after another, or as a stage of a pipeline."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from sennit.engine.batch import MicroBatch
from sennit.engine.passes import Passes, Tally
from sennit.engine.staging import Probe, Staging, signature
from sennit.pipeline.blocks import Blocks
from sennit.pipeline.schedule import Scheduler, Work
from sennit.pipeline.trace import Flow, Output
from sennit.pipeline.visit import StageVisit, Visit
from sennit.world import World
from sennit.zero.storage import Storage

KEPT_SHAPES = 64


@dataclass
class Runner:
    passes: Passes
    storage: Storage

    def run(self, tally: Tally, loss_scale: float | None = None) -> None:
        """With a `loss_scale`, also runs backward."""
        for micro in tally.share.micro_batches:
            objective = self.passes.forward(micro, tally, Visit(self.passes.no_sums()))
            if loss_scale is not None:
                self.storage.before_backward(is_last=micro is tally.share.micro_batches[-1])
                (objective * loss_scale).backward()


@dataclass
class PipelineRunner(Runner):
    world: World
    staging: Staging
    probe: Probe
    scheduler: Scheduler

    def __post_init__(self) -> None:
        self._blocks = Blocks(self.passes.root.model, self.staging.cut.blocks)
        self._flows: dict[Any, Flow] = {}
        self._outputs: dict[Any, dict[str, Any]] = {}

    def run(self, tally: Tally, loss_scale: float | None = None) -> None:
        micro_batches = list(tally.share.micro_batches)
        if not micro_batches:
            return
        filler = replace(micro_batches[-1], number=-1, is_filler=True)
        micro_batches += [filler] * (self.scheduler.fitting_count(len(micro_batches)) - len(micro_batches))
        with self.world.together():
            flows, outputs = zip(*(self._look_at(micro, tally) for micro in micro_batches), strict=True)
        keys = self.staging.cut.messages(flows[0])
        # Micro-batches may differ in size and a schedule's buffers cannot, so each tensor travels flat and padded.
        messages = [
            (
                (len(self.passes.no_sums()), torch.float32),
                *((max(_like(each, key).numel() for each in outputs), _like(outputs[0], key).dtype) for key in sent),
            )
            for sent in keys[:-1]
        ]
        failures = []

        def forward(stage: int, place: int, received: Sequence[torch.Tensor]) -> Any:
            carried, *flat = received or [self.passes.no_sums().requires_grad_()]
            likes = {key: _like(outputs[place], key) for key in keys[stage - 1]}
            known = {
                key: row[: like.numel()].view(like.shape) for (key, like), row in zip(likes.items(), flat, strict=True)
            }
            visit = StageVisit(
                carried, self._blocks, outputs[place], self.staging.cut.stages[stage], known, keys[stage]
            )
            result = self.passes.forward(micro_batches[place], tally, visit)
            failures.extend([visit.failure] if visit.failure else [])
            if visit.is_last:
                return result.reshape(1) * (loss_scale or 1)
            rows = zip(result, messages[stage], strict=True)
            return tuple(F.pad(tensor.flatten(), (0, length - tensor.numel())) for tensor, (length, _) in rows)

        backwards = len(micro_batches) * len(keys) // self.staging.ranks
        work = Work(forward, None if loss_scale is None else self._counting_down(backwards))
        self.scheduler.run(len(micro_batches), messages, work)
        with self.world.together():
            if failures:
                raise failures[0]

    def _counting_down(self, backwards: int) -> Callable[[], None]:
        left = iter(reversed(range(backwards)))
        return lambda: self.storage.before_backward(is_last=next(left) == 0)

    def _look_at(self, micro: MicroBatch, tally: Tally) -> tuple[Flow, dict[str, Any]]:
        inputs = self.passes.task.inputs(micro.inputs, with_loss=not tally.predicting)
        training = self.passes.root.model.training
        describe = partial(signature, inputs)
        kind, size = (training, *inputs, describe(sizes=False)), (training, *inputs, describe(sizes=True))
        if kind not in self._flows:
            flow = self.probe.trace(inputs, training)
            self.staging.check(flow)
            self._flows[kind], self._outputs[size] = flow, flow.outputs
        outputs = self._outputs.pop(size, None) or self.probe.outputs(inputs, training, self._flows[kind])
        self._outputs[size] = outputs
        if len(self._outputs) > KEPT_SHAPES:
            del self._outputs[next(iter(self._outputs))]
        return self._flows[kind], outputs


def _like(outputs: dict[str, Any], key: Output) -> torch.Tensor:
    return tree_leaves(outputs[key.block])[key.place]
