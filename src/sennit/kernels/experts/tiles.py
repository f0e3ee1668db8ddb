"""The tiles that Triton's grouped GEMMs may use. Each is a candidate, and the GPU's trial chooses.

Triton's own autotuner would choose anew in each process, and so change the sums from run to run and from rank to rank.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sennit.kernels.dequantize.formats import QuantizedStack
from sennit.kernels.experts.activation import Gate
from sennit.kernels.table import Gpu


class Tile(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    """Steps of the sum whose operands are on their way into shared memory at once."""
    registers: int | None = None
    """For each thread. Without a limit, the assembler may spill one to reach a round number."""

    def __str__(self) -> str:
        return f"{self.rows}x{self.columns}x{self.depth}"

    def keywords(self) -> dict[str, int | None]:
        sides = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return sides | {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": self.registers}

    def for_matmul(self, stack: Tensor | QuantizedStack, epilogue: str | None, gate: Gate | None) -> "Tile":
        _, inner, width = stack.shape
        # The activation's gradients take more registers than the sum itself, and so does parting interleaved columns.
        widest = 256 // (2 if epilogue == "gradients" else 1) // (2 if gate and gate.interleaved else 1)
        columns = min(self.columns, widest)
        return self._replace(columns=_fitted(columns, width), depth=_fitted(self.depth, inner))

    def for_gradient(self, height: int, width: int, gathers: bool) -> "Tile":
        # Here the sum runs over the gathered rows. Loading their numbers first takes up half of the stages.
        stages = 2 * self.stages - 1 if gathers else self.stages
        # The old total is loaded beside the new one, and the registers hold both only up to this width.
        columns = min(self.columns, 128)
        return self._replace(rows=_fitted(self.rows, height), columns=_fitted(columns, width), stages=stages)


def tiles_for(gpu: Gpu, dtype: torch.dtype, is_quantized: bool) -> list[Tile]:
    """The first fits the 99 KiB of shared memory of the smallest cards."""
    if dtype == torch.float32:
        return [Tile(64, 64, 16, 8, 2)]
    if is_quantized:
        # A tile of weights is dequantized once for each tile of rows, so these have many rows and few weights.
        return [Tile(128, 64, 64, 8, 3, registers=255), Tile(64, 64, 64, 4, 3, registers=255)]
    tiles = [Tile(128, 128, 64, 8, 3), Tile(64, 128, 32, 4, 4)]
    if gpu.capability[0] in (9, 10):
        tiles.insert(1, Tile(128, 256, 64, 8, 3))
    return tiles


def _fitted(side: int, length: int) -> int:
    """Shrinks a side to a narrow matrix, such as a low-rank factor. `tl.dot` takes none under 16."""
    return min(side, max(16, 1 << (length - 1).bit_length()))
