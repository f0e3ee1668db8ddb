"""Launches Triton's grouped GEMMs on the rows of one call of the experts."""

from typing import Any, NamedTuple

import triton
from torch import Tensor

from sennit.kernels.dequantize.formats import QuantizedStack
from sennit.kernels.dequantize.triton_kernels import operands_of
from sennit.kernels.experts import triton_gemms
from sennit.kernels.experts.activation import Gate
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.tiles import Tile
from sennit.kernels.experts.triton_routes import SortedSlots
from sennit.kernels.triton_rows import WITH_FMA, with_dense_rows


class ByToken(NamedTuple):
    """A matrix with a row for each token. A GEMM gathers each slot's row as it reads."""

    rows: Tensor


class Update(NamedTuple):
    """LoRA's addition to a GEMM: `low_rank @ factor`."""

    low_rank: Tensor  # [count, rank]
    factor: Tensor  # [experts, rank, out]


class Gemms:
    def __init__(self, routes: SortedSlots, top_k_weights: Tensor, tile: Tile) -> None:
        self._routes = routes
        self._top_k_weights = top_k_weights
        self._tile = tile

    def new_rows(self, width: int, like: Tensor, **keywords: Any) -> Tensor:
        return like.new_empty(len(self._routes.slots), width, **keywords)

    def column_tiles(self, stack: Tensor | QuantizedStack, epilogue: str | None, gate: Gate | None) -> int:
        return triton.cdiv(stack.shape[2], self._tile.for_matmul(stack, epilogue, gate).columns)

    def matmul(
        self,
        source: Tensor | ByToken,
        stack: Tensor | QuantizedStack,  # [experts, in, out]
        update: Update | None = None,
        bias: Tensor | None = None,
        epilogue: str | None = None,
        gate: Gate | None = None,
        weighted: Tensor | None = None,
        preact: Tensor | None = None,
        routing_terms: Tensor | None = None,
    ) -> Tensor:
        """`triton_gemms.matmul` describes the arguments."""
        source, layout = self._operand(source)
        experts, inner, width = stack.shape
        tile = self._tile.for_matmul(stack, epilogue, gate)
        result = self.new_rows(width if preact is None else preact.shape[1], source)
        if isinstance(stack, QuantizedStack):
            along_inner = stack.quant_format.transposed
            *weights, quantized = operands_of(stack, tile.depth if along_inner else tile.columns)
            stored = {"FORMAT": quantized, "BLOCKS_ALONG_INNER": along_inner, "STRIDES": None}
        else:
            weights = [stack, None, None]
            stored = {"FORMAT": None, "BLOCKS_ALONG_INNER": None, "STRIDES": stack.stride()}
        # The host does not know the experts' counts, so it allows for a part-filled tile at the end of each.
        row_tiles = len(result) // tile.rows + min(experts, len(result))
        triton_gemms.matmul[(row_tiles * triton.cdiv(width, tile.columns),)](
            source,
            *weights,
            self._routes.slots,
            self._routes.bounds,
            experts,
            result,
            *(update or (None, None)),
            None if bias is None else bias.contiguous(),
            self._top_k_weights if epilogue else None,
            weighted,
            preact,
            routing_terms,
            EPILOGUE=epilogue,
            GATE=gate and tuple(gate),
            LAYOUT=layout,
            FACTOR_STRIDES=update and update.factor.stride(),
            RANK=update and update.factor.shape[1],
            INNER=inner,
            WIDTH=width,
            **stored,
            **tile.keywords(),
            **WITH_FMA,
        )
        return result

    def add_gradient(self, main_grad: MainGrad | None, left: Tensor | ByToken, right: Tensor | ByToken) -> None:
        """Adds `left.T @ right`, over each expert's rows. For a bias, `left` has one column."""
        if main_grad is None:
            return

        def work() -> None:
            gradient, overwrite = main_grad.claim_all()
            gradient = gradient if gradient.ndim == 3 else gradient[:, None]
            experts, height, width = gradient.shape
            (lefts, left_layout) = self._operand(left)
            (rights, right_layout) = self._operand(right)
            tile = self._tile.for_gradient(height, width, isinstance(left, ByToken) or isinstance(right, ByToken))
            grid = triton.cdiv(height, tile.rows) * triton.cdiv(width, tile.columns), experts
            tensors = lefts, rights, self._routes.slots, self._routes.bounds, gradient
            layouts = left_layout, right_layout, gradient.stride()
            triton_gemms.add_gradient[grid](*tensors, overwrite, *layouts, height, width, **tile.keywords(), **WITH_FMA)

        main_grad.submit(work)

    def _operand(self, operand: Tensor | ByToken) -> tuple[Tensor, tuple[int, int | None]]:
        is_gathered = isinstance(operand, ByToken)
        matrix = with_dense_rows(operand.rows if isinstance(operand, ByToken) else operand)
        return matrix, (matrix.stride(0), self._routes.places.shape[1] if is_gathered else None)
