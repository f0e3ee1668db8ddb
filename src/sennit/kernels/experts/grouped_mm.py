"""The GEMMs of the grouped back end, on PyTorch's `grouped_mm`."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.kernels.dequantize.formats import QuantizedStack
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import Routes

DEQUANTIZED_ELEMENTS = 2**29
"""How much of a quantized stack is dequantized at once, unless one expert has more. In bf16 that is 1 GiB."""


class GroupedGemms:
    def __init__(self, routes: Routes, dequantize: Callable[[QuantizedStack], Tensor]) -> None:
        self._ends = routes.ends
        self._dequantize = dequantize

    def matmul(self, rows: Tensor, stack: Tensor | QuantizedStack) -> Tensor:
        """Each row times its expert's matrix in a stack of [experts, in, out]."""
        if isinstance(stack, Tensor):
            return F.grouped_mm(rows, stack, offs=self._ends)
        count = max(1, DEQUANTIZED_ELEMENTS // stack.shape[1:].numel())
        if count >= len(stack):
            return F.grouped_mm(rows, self._dequantize(stack), offs=self._ends)
        result = rows.new_empty(len(rows), stack.shape[2])
        for first in range(0, len(stack), count):
            experts = slice(first, min(first + count, len(stack)))
            start = self._bounds_on_host[first]
            stop = self._bounds_on_host[experts.stop]
            some = self._dequantize(replace(stack, experts=stack.experts[experts]))
            result[start:stop] = F.grouped_mm(rows[start:stop], some, offs=self._ends[experts] - start)
        return result

    @cached_property
    def _bounds_on_host(self) -> list[int]:
        """The host waits for these, to know which rows go with the experts that it dequantizes."""
        return [0, *self._ends.tolist()]

    def add_gradient(self, main_grad: MainGrad, left: Tensor, right: Tensor) -> None:
        main_grad.submit(lambda: main_grad.add_all(self.matmul(left.T, right)))

    def sum_by_expert(self, rows: Tensor) -> Tensor:
        return torch.segment_reduce(rows.float(), "sum", offsets=F.pad(self._ends, (1, 0)), unsafe=True, initial=0)
