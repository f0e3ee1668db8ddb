"""One micro-batch's time in one stage. The model's own forward runs, and blocks of earlier stages are replayed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from sennit.errors import ModelError, SennitError
from sennit.pipeline.blocks import Blocks, Leave
from sennit.pipeline.trace import Output

Seeding = Callable[[int], AbstractContextManager[None]]


class Visit:
    """The case of one stage, which is the whole model."""

    is_last = True

    def __init__(self, carried: torch.Tensor) -> None:
        self.carried = carried
        """Sums for the balance term, from the stages before."""
        self.sent: list[torch.Tensor] = []

    def run(self, model: Callable[[], Any], seeding: Seeding) -> Any:
        """The model's output. None if the stage is not the last."""
        return model()

    def fail(self, error: SennitError) -> None:
        raise error


class StageVisit(Visit):
    def __init__(
        self,
        carried: torch.Tensor,
        blocks: Blocks,
        outputs: Mapping[str, Any],
        mine: range,
        received: Mapping[Output, torch.Tensor],
        to_send: Sequence[Output],
    ) -> None:
        """`outputs` has what each block returns for this micro-batch, without values. `mine` are places in it."""
        super().__init__(carried)
        self.is_last = mine.stop == len(outputs)
        self.failure: SennitError | None = None
        self._blocks, self._outputs, self._mine, self._to_send = blocks, outputs, mine, to_send
        self._known = dict(received)
        self._expected = enumerate(outputs)

    def run(self, model: Callable[[], Any], seeding: Seeding) -> Any:
        with self._blocks.handled_by(partial(self._call_block, seeding)):
            return model()
        self.sent = [self._known[output] for output in self._to_send]
        return None

    def fail(self, error: SennitError) -> None:
        """The other stages are waiting for this one, so the error is kept until the schedule has ended."""
        self.failure = error

    def _call_block(self, seeding: Seeding, path: str, run: Callable[[], Any], _arguments: Any) -> Any:
        place, expected = next(self._expected, (0, None))
        if path != expected:
            raise ModelError(f"{path} ran in place of {expected}. Stages need the same blocks in each pass: use pp=1.")
        shapes, structure = tree_flatten(self._outputs[path])
        if place < self._mine.start:
            return tree_unflatten([self._replay(Output(path, n), like) for n, like in enumerate(shapes)], structure)
        # Code between blocks then draws the same numbers on every stage that runs it.
        with seeding(place):
            output = run()
        leaves, is_leaving = tree_leaves(output), place + 1 == self._mine.stop and not self.is_last
        for key in (key for key in self._to_send if key.block == path):
            tensor, like = leaves[key.place], shapes[key.place]
            if (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
                raise ModelError(f"The shape or type of the output of {path} follows its values. Use pp=1.")
            # The model may yet change it in place.
            self._known[key] = tensor if is_leaving else tensor.clone()
        if is_leaving:
            raise Leave
        return output

    def _replay(self, key: Output, like: Any) -> Any:
        if key in self._known:
            return self._known[key].clone()
        return placeholder(like, self.carried.device).contiguous() if isinstance(like, torch.Tensor) else like


def placeholder(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """For values that no result depends on. They are NaN, so that one that did would not pass unseen."""
    return torch.full((), torch.nan if like.is_floating_point() else 0, dtype=like.dtype, device=device).expand_as(like)
