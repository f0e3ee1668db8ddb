"""One micro-batch's time in one stage. The model's own forward runs, and blocks of earlier stages are replayed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch

from sennit.core.torch_private import tree_flatten, tree_leaves, tree_unflatten
from sennit.errors import ModelError, SennitError
from sennit.model.block_calls import Leave
from sennit.probe.dataflow import Output

Seeding = Callable[[int], AbstractContextManager[None]]


@dataclass
class StagePass:
    carried: torch.Tensor
    """Sums for the balance terms, from the stages before."""
    outputs: Mapping[str, Any]
    """What each block returns for this micro-batch, without values."""
    mine: range
    """This stage's blocks, as places in `outputs`."""
    known: dict[Output, torch.Tensor]
    """The blocks' outputs that were received, and then also those that will be sent."""
    to_send: Sequence[Output]
    seeding: Seeding
    failure: SennitError | None = None

    def __post_init__(self) -> None:
        self.is_last = self.mine.stop == len(self.outputs)
        self._expected = enumerate(self.outputs)

    def message(self, balance_sums: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """What goes to the next stage. `balance_sums` include those that were `carried` here."""
        return balance_sums, *(self.known[output] for output in self.to_send)

    def fail_later(self, error: SennitError) -> torch.Tensor:
        """The other stages are waiting for this one, so the error is kept until the schedule ends. Returns a loss."""
        self.failure = error
        return self.carried.sum() * 0

    def call_block(self, path: str, run: Callable[[], Any], _arguments: Any) -> Any:
        place, expected = next(self._expected, (0, None))
        if path != expected:
            raise ModelError(f"{path} ran in place of {expected}. Stages need the same blocks in each pass: use pp=1.")
        shapes, structure = tree_flatten(self.outputs[path])
        if place < self.mine.start:
            return tree_unflatten([self._replay(Output(path, n), like) for n, like in enumerate(shapes)], structure)
        # Code between blocks then draws the same numbers on every stage that runs it.
        with self.seeding(place):
            output = run()
        leaves = tree_leaves(output)
        is_leaving = place + 1 == self.mine.stop and not self.is_last
        for key in (key for key in self.to_send if key.block == path):
            tensor = leaves[key.place]
            like = shapes[key.place]
            if (tensor.shape, tensor.dtype) != (like.shape, like.dtype):
                raise ModelError(f"The shape or type of the output of {path} follows its values. Use pp=1.")
            # The model may yet change it in place.
            self.known[key] = tensor if is_leaving else tensor.clone()
        if is_leaving:
            raise Leave
        return output

    def _replay(self, key: Output, like: Any) -> Any:
        if key in self.known:
            return self.known[key].clone()
        return placeholder(like, self.carried.device).contiguous() if isinstance(like, torch.Tensor) else like


def placeholder(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """For values that no result depends on. They are NaN, so that one that did would not pass unseen."""
    return torch.full((), torch.nan if like.is_floating_point() else 0, dtype=like.dtype, device=device).expand_as(like)
