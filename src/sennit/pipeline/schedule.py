"""Runs micro-batches through the stages, on PyTorch's schedules."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed import pipelining

from sennit.errors import SennitError
from sennit.kernels.parts import GradientSink
from sennit.world import Group

Message = tuple[tuple[int, torch.dtype], ...]
"""The length and type of each flat tensor that one stage sends to the next."""
SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
}


@dataclass
class Work:
    forward: Callable[[int, int, Sequence[torch.Tensor]], Any]
    """From a stage, a micro-batch's place and the message that it got: the message to send, or the loss."""
    before_backward: Callable[[], None] | None
    """None if there is no backward."""


class Scheduler:
    def __init__(self, name: str, group: Group, device: torch.device, sinks: Sequence[GradientSink]) -> None:
        self._name, self._group, self._device = name, group, device
        self._takes_list = name in ("interleaved", "zero-bubble")
        # PyTorch would split a backward by running it twice, and the experts' gradients would be added twice.
        self._deferring = list(sinks) if name == "zero-bubble" else None
        self._latest: dict[bool, tuple[Any, Any]] = {}
        self._work: Work | None = None

    def fitting_count(self, count: int) -> int:
        """The least number of micro-batches, `count` or more, that the schedule can run."""
        while self._takes_list and count % max(1, count // self._group.size):
            count += 1
        return count

    def run(self, count: int, messages: Sequence[Message], work: Work) -> None:
        """`messages` has one entry for each stage but the last."""
        training, key = work.before_backward is not None, (count, tuple(messages))
        # A schedule's buffers keep their size, so another size needs another schedule.
        if self._latest.get(training, (None,))[0] != key:
            self._latest[training] = key, self._build(count, messages, training)
        self._work, places = work, torch.arange(count)
        try:
            self._latest[training][1].step(place=places, target=places, return_outputs=False)
        except RuntimeError as error:
            raise (error.__cause__ if isinstance(error.__cause__, SennitError) else error) from error.__cause__
        finally:
            self._work = None

    def _build(self, count: int, messages: Sequence[Message], training: bool) -> Any:
        def examples(message: Message) -> tuple[torch.Tensor, ...]:
            return tuple(
                torch.empty(length, dtype=dtype, device="meta", requires_grad=training and dtype.is_floating_point)
                for length, dtype in message
            )

        ends = [(), *messages, ((1, torch.float32),)]
        stages = [
            _Stage(
                _Forward(partial(self._forward, index)),
                index,
                len(messages) + 1,
                self._device,
                input_args=examples(ends[index]),
                output_args=examples(ends[index + 1]),
                group=self._group.handle,
                dw_builder=None if self._deferring is None else self._take_deferred,
            )
            for index in range(self._group.index, len(messages) + 1, self._group.size)
        ]
        for stage in stages:
            stage.before_backward = self._before_backward
        # With fewer micro-batches than stages, 1F1B has no steady phase, and is GPipe.
        kind = SCHEDULES["gpipe" if self._name == "1f1b" and count < self._group.size else self._name]
        loss_fn = (lambda loss, _target: loss.reshape(())) if training else None
        return kind(stages if self._takes_list else stages[0], count, loss_fn, scale_grads=False)

    def _forward(self, stage: int, *received: torch.Tensor, place: torch.Tensor) -> Any:
        assert self._work is not None
        return self._work.forward(stage, int(place), received)

    def _before_backward(self) -> None:
        if self._work is not None and self._work.before_backward is not None:
            self._work.before_backward()
            for sink in self._deferring or ():
                sink.deferred = []

    def _take_deferred(self) -> Callable[[], None]:
        products = [product for sink in self._deferring or () for product in sink.deferred or ()]
        for sink in self._deferring or ():
            sink.deferred = None

        @torch.no_grad()
        def run() -> None:
            for product in products:
                product()

        return run


class _Forward(nn.Module):
    """Hides FSDP from the schedule, which would keep all weights and gradients whole until the step ends."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward


class _Stage(pipelining.PipelineStage):
    before_backward: Callable[[], None]

    def backward_one_chunk(self, *args: Any, **kwargs: Any) -> None:
        self.before_backward()
        super().backward_one_chunk(*args, **kwargs)
