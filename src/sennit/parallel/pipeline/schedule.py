"""Runs micro-batches through the stages, on PyTorch's schedules."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed import pipelining

from sennit.core.torch_private import stage_inputs, tree_map_only
from sennit.core.world import Group
from sennit.errors import SennitError
from sennit.kernels.experts.main_grad import MainGrad, Postponed

Message = tuple[tuple[int, torch.dtype], ...]
"""The length and type of each flat tensor that one stage sends to the next."""
SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero-bubble": pipelining.ScheduleInterleavedZeroBubble,
}


StageForward = Callable[[int, int, Sequence[torch.Tensor]], Any]
"""Takes a stage, a micro-batch's index and the tensors received. Gives the tensors to send or, at the end, the loss."""


class Scheduler:
    def __init__(self, name: str, group: Group, device: torch.device, main_grads: Sequence[MainGrad]) -> None:
        self._name = name
        self._group = group
        self._device = device
        self._takes_list = name in ("interleaved", "zero-bubble")
        # PyTorch would split a backward by running it twice, and the experts' gradients would be added twice.
        self._postponed = Postponed(main_grads) if name == "zero-bubble" else None
        self._latest: dict[bool, tuple[Any, Any]] = {}
        self._stage_forward: StageForward | None = None
        self._on_backward: Callable[[], None] | None = None

    def fitting_count(self, count: int) -> int:
        """The least number of micro-batches, `count` or more, that the schedule can run."""
        while self._takes_list and count % max(1, count // self._group.size):
            count += 1
        return count

    def run(
        self, count: int, messages: Sequence[Message], forward: StageForward, on_backward: Callable[[], None] | None
    ) -> None:
        """`messages` has one entry for each stage but the last. `on_backward` runs before each backward, if any."""
        training = on_backward is not None
        key = (count, tuple(messages))
        # A schedule's buffers keep their size, so another size needs another schedule.
        if self._latest.get(training, (None,))[0] != key:
            self._latest[training] = key, self._build(count, messages, training)
        self._stage_forward = forward
        self._on_backward = on_backward
        places = torch.arange(count)
        try:
            self._latest[training][1].step(place=places, target=places, return_outputs=False)
        except RuntimeError as error:
            raise (error.__cause__ if isinstance(error.__cause__, SennitError) else error) from error.__cause__
        finally:
            self._stage_forward = self._on_backward = None

    def _build(self, count: int, messages: Sequence[Message], training: bool) -> Any:
        def examples(message: Message) -> tuple[torch.Tensor, ...]:
            return tuple(
                _as_floats(torch.empty(length, dtype=dtype, device="meta")).requires_grad_(training)
                for length, dtype in message
            )

        ends = [(), *messages, ((1, torch.float32),)]
        stages = [
            _Stage(
                _Forward(partial(self._forward, index, ends[index])),
                index,
                len(messages) + 1,
                self._device,
                input_args=examples(ends[index]),
                output_args=examples(ends[index + 1]),
                group=self._group.handle,
                dw_builder=self._postponed.end if self._postponed else None,
            )
            for index in range(self._group.index, len(messages) + 1, self._group.size)
        ]
        for stage in stages:
            stage.before_backward = self._before_backward
        # With fewer micro-batches than stages, 1F1B has no steady phase, and is GPipe.
        kind = SCHEDULES["gpipe" if self._name == "1f1b" and count < self._group.size else self._name]
        loss_fn = (lambda loss, _target: loss.reshape(())) if training else None
        return kind(stages if self._takes_list else stages[0], count, loss_fn, scale_grads=False)

    def _forward(self, stage: int, message: Message, *floats: torch.Tensor, place: torch.Tensor) -> Any:
        assert self._stage_forward is not None
        received = [_from_floats(tensor, dtype) for tensor, (_, dtype) in zip(floats, message, strict=True)]
        return tree_map_only(torch.Tensor, _as_floats, self._stage_forward(stage, int(place), received))

    def _before_backward(self) -> None:
        if self._on_backward is not None:
            self._on_backward()
            if self._postponed:
                self._postponed.begin()


def _as_floats(tensor: torch.Tensor) -> torch.Tensor:
    """torch 2.11 wants a gradient for all that a stage receives, so integers travel as floats with the same bits."""
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.long().view(torch.float64)


def _from_floats(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if dtype.is_floating_point or dtype.is_complex else tensor.detach().view(torch.int64).to(dtype)


class _Forward(nn.Module):
    """Hides FSDP from the schedule, which would keep all weights and gradients whole until the step ends."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = forward


class _Stage(pipelining.PipelineStage):
    before_backward: Callable[[], None]

    def backward_one_chunk(self, bwd_chunk_id: int, *args: Any, **kwargs: Any) -> None:
        if not self.has_backward:
            return
        self.before_backward()
        inputs = stage_inputs(self, bwd_chunk_id)
        super().backward_one_chunk(bwd_chunk_id, *args, **kwargs)
        # The stage before waits for a gradient of all that it sent. torch 2.11 fails if the loss did not use one.
        self.bwd_cache[bwd_chunk_id] = tuple(
            torch.zeros_like(tensor) if gradient is None and tensor.requires_grad else gradient
            for tensor, gradient in zip(inputs, self.bwd_cache[bwd_chunk_id], strict=False)
        )
