"""The products of the grouped path, on PyTorch's `grouped_mm`."""

from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import Routes
from sennit.kernels.experts.projection import Projection
from sennit.kernels.experts.steps import Steps
from sennit.kernels.packing import PackedStack

UNPACKED_ELEMENTS = 2**25
"""How much of a packed stack is unpacked at once, unless one expert has more."""


class GroupedProducts:
    """A subclass may fuse a product with the step before or after it."""

    def __init__(self, routes: Routes, steps: Steps) -> None:
        self.routes, self.steps = routes, steps
        # The last expert also takes the slots that have none, because grouped_mm would leave their rows unwritten.
        self._ends = F.pad(routes.ends[:-1], (0, 1), value=len(routes.slots))

    def rows_of(self, source: Tensor) -> Any:
        """Each slot's row of `source` [tokens, width], in a form that only these products need to read."""
        return self.steps.gather(source, self.routes.tokens)

    def times(self, rows: Any, stack: Tensor | PackedStack) -> Tensor:
        if isinstance(stack, Tensor):
            return F.grouped_mm(rows, stack, offs=self._ends)
        result, count = rows.new_empty(len(rows), stack.shape[2]), max(1, UNPACKED_ELEMENTS // stack.shape[1:].numel())
        for first in range(0, len(stack), count):
            experts = slice(first, min(first + count, len(stack)))
            if (start := self._bounds_on_host[first]) < (stop := self._bounds_on_host[experts.stop]):
                result[start:stop] = F.grouped_mm(rows[start:stop], stack[experts], offs=self._ends[experts] - start)
        return result

    @cached_property
    def _bounds_on_host(self) -> list[int]:
        """The host waits for these, to know which rows go with the experts that it unpacks."""
        return [0, *self._ends.tolist()]

    def add_product(self, main_grad: MainGrad, left: Any, right: Any) -> None:
        main_grad.submit(lambda: main_grad.add_all(self.times(left.T, right)))

    def sum_by_expert(self, rows: Tensor) -> Tensor:
        return torch.segment_reduce(rows.float(), "sum", offsets=F.pad(self._ends, (1, 0)), unsafe=True, initial=0)

    def preact(self, up: Projection, bias: Tensor | None, hidden: Tensor) -> Tensor:
        preact = up.forward(self.times, self.rows_of(hidden))
        return preact if bias is None else preact.add_(bias[self.routes.experts])

    def up_and_activate(
        self, up: Projection, bias: Tensor | None, hidden: Tensor, routing_weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The first product, and its activation times the routing weights."""
        preact = self.preact(up, bias, hidden)
        return preact, self.steps.activate(preact, routing_weights)

    def down_and_activate_backward(
        self, down: Projection, grad_result: Any, preact: Tensor, routing_weights: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """What `Steps.activate_backward` gives, from the gradient of the second product."""
        return self.steps.activate_backward(preact, routing_weights, down.backward(self.times, grad_result))
