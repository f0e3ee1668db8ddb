"""A rank's experts in one MoE layer, as an entry in the table of kernels.

An implementation is called as `fused_experts` is, without its `backend`.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.kernels.dequantize.formats import QuantFormat, QuantizedStack
from sennit.kernels.dequantize.stacks import suits_bitsandbytes, with_bitsandbytes
from sennit.kernels.experts.activation import Activation, Gate
from sennit.kernels.experts.function import fused_experts
from sennit.kernels.experts.grouped import GroupedBackend, has_grouped_mm
from sennit.kernels.experts.looped import LoopedBackend
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import ExpertsSpec, Stacks
from sennit.kernels.experts.reference import reference_experts
from sennit.kernels.experts.sonic import sonic_experts
from sennit.kernels.experts.tiles import Tile, tiles_for
from sennit.kernels.table import TRIAL_TOKENS, Candidate, Case, Gpu, Operation, as_leaf, random_values

TRIAL_WEIGHTS = 2**27
"""A trial has at most about this many weights, and so may have fewer experts. Each gets as many rows as it would."""


@dataclass(frozen=True)
class Experts(Operation):
    name = "experts"
    experts: int
    """On the rank that holds the most."""
    hidden: int
    first: int
    """The width of the first matmul's result. `width` is that of the activation's."""
    width: int
    k: int
    gate: Gate | None = None
    """None for an activation that is left to PyTorch."""
    trains: bool = True
    transposed: bool = False
    biased: bool = False
    ranks: tuple[int, ...] = ()
    """Of LoRA on the two stacks, with 0 for none."""
    quant_formats: tuple[QuantFormat | None, ...] = ()

    def plain(self) -> Candidate:
        return Candidate("loop", "torch", lambda: partial(fused_experts, backend=LoopedBackend()))

    def faster(self, gpu: Gpu) -> list[Candidate]:
        quant_formats = [quant_format for quant_format in self.quant_formats if quant_format]
        has_gemm = has_grouped_mm(self.dtype, gpu.capability, self.experts, (self.hidden, self.first, self.width))
        found = []
        if gpu.runs_triton:
            first, *others = (
                Candidate(f"triton {tile}", "triton", partial(_on_triton, tile))
                for tile in tiles_for(gpu, self.dtype, bool(quant_formats))
            )
            with_steps = [Candidate("grouped_mm and triton", "triton", _on_grouped_mm_and_triton)] if has_gemm else []
            found += [first, *with_steps, *others]
        is_plain = self.gate == Gate() and not (self.transposed or self.biased or self.ranks or quant_formats)
        if is_plain and has_gemm and gpu.capability[0] in (9, 10) and find_spec("sonicmoe"):
            found.append(Candidate("sonicmoe", "library", lambda: sonic_experts))
        if has_gemm and quant_formats and all(map(suits_bitsandbytes, quant_formats)) and find_spec("bitsandbytes"):
            backend = GroupedBackend(dequantize=with_bitsandbytes)
            found.append(Candidate("bitsandbytes", "library", lambda: partial(fused_experts, backend=backend)))
        if has_gemm:
            found.append(Candidate("grouped_mm", "torch", lambda: partial(fused_experts, backend=GroupedBackend())))
        return found

    @staticmethod
    def adds_gradients_in_gemm(candidate: Candidate) -> bool:
        return candidate.name.startswith("triton")

    def reference(self) -> Any:
        return self._plainly

    def _plainly(self, hidden: Tensor, index: Tensor, weights: Tensor, stacks: Stacks, spec: Any, _: Any) -> Tensor:
        up, down = (stack[:] for stack in spec.stacks(stacks, self.dtype)[:2])
        return reference_experts(hidden, index, weights, stacks._replace(up=up.float(), down=down.float()), spec)

    def cases(self, device: torch.device) -> Iterator[Case]:
        experts = min(self.experts, max(4, TRIAL_WEIGHTS // (self.hidden * (self.first + self.width))))
        tokens = -(-TRIAL_TOKENS * experts // self.experts)
        draw = random_values(device, self.dtype)
        case = partial(self._case, draw, self._stacks(draw, experts))

        def choices(tokens: int, among: int) -> Tensor:
            return torch.randint(among, (tokens, self.k), generator=torch.Generator().manual_seed(0)).to(device)

        yield Case("even routing", case(choices(tokens, experts), passes=1))
        # Few experts have many rows, and many have few. Some choices are for no expert.
        ragged = choices(tokens // 8 + 3, (experts + 1) ** 2).float().sqrt().long()
        yield Case("ragged experts", case(ragged, passes=2))
        yield Case("empty experts", case(choices(5, experts) // 2 * 2 + 1, passes=1, knows_routed=True))
        yield Case("an overloaded expert", case(choices(tokens // 4 + 1, 1), passes=2, knows_routed=True))

    def _stacks(self, draw: Callable[..., Tensor], experts: int) -> Stacks:
        tensors: dict[str, Tensor] = {}
        for place, (name, inner, outer) in enumerate(
            [("up", self.hidden, self.first), ("down", self.width, self.hidden)]
        ):
            if self.quant_formats and (quant_format := self.quant_formats[place]):
                tensors[name] = _random_codes(draw, experts, quant_format, inner**-0.5)
            else:
                tensors[name] = draw(
                    experts, *((inner, outer) if self.transposed else (outer, inner)), scale=inner**-0.5
                )
            if self.biased:
                tensors[f"{name}_bias"] = draw(experts, outer, scale=0.3)
            if self.ranks and (rank := self.ranks[place]):
                tensors[f"{name}_a"] = draw(experts, rank, inner, scale=inner**-0.5)
                tensors[f"{name}_b"] = draw(experts, outer, rank, scale=0.5 * rank**-0.5)
        return Stacks(**tensors)

    def _case(
        self, draw: Callable[..., Tensor], stacks: Stacks, index: Tensor, passes: int, knows_routed: bool = False
    ) -> Callable[[Any, torch.dtype], list[Tensor]]:
        hidden = draw(len(index), self.hidden)
        grad_output = draw(len(index), self.hidden)
        routing_weights = draw(*index.shape).sigmoid()
        routed = int((index < len(stacks.up)).sum()) if knows_routed else None
        spec = ExpertsSpec(self._activation(), self.transposed, quant_formats=self.quant_formats)

        def run(implementation: Any, dtype: torch.dtype) -> list[Tensor]:
            inputs = as_leaf(hidden, dtype)
            weights = as_leaf(routing_weights, dtype)
            leaves: list[Any] = [
                each if each is None or not each.is_floating_point() else as_leaf(each, dtype, self.trains or place > 3)
                for place, each in enumerate(stacks)
            ]
            trained = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
            sums = {leaf: MainGrad(leaf, torch.float32) for leaf in trained if any(leaf is each for each in leaves[:4])}
            settings = replace(spec, main_grads=tuple(map(sums.get, leaves[:4])), dtype=dtype)
            for _ in range(passes):
                output = implementation(inputs, index, weights, Stacks(*leaves), settings, routed)
                output.backward(grad_output.to(dtype))
            gradients = [sums[leaf].total() if leaf.grad is None else leaf.grad for leaf in trained]
            return [output, inputs.grad, weights.grad, *gradients]  # type: ignore[list-item]

        return run

    def _activation(self) -> Activation:
        """One that PyTorch runs is the same for every candidate, so any other of its shape can stand in for it."""
        if self.gate:
            return Activation.of(self.gate)
        return Activation(lambda preact: F.gelu(preact[:, : self.width]) * preact[:, -self.width :])


def _random_codes(draw: Callable[..., Tensor], experts: int, quant_format: QuantFormat, size: float) -> Tensor:
    """A quantized stack whose values are about `size`."""
    like = draw(1)
    stack = QuantizedStack(like.new_zeros(experts, quant_format.nbytes, dtype=torch.uint8), quant_format)
    codes, scales = quant_format.parts(stack.experts)
    for expert in codes:
        expert.copy_((draw(*expert.shape).float() * 997).int() % 256)
    if quant_format.format == "fp8":
        codes &= 0xBF  # This leaves out NaN, and the values from 2 on.
    usual = {"nf4": 0.55, "mxfp4": 3.0, "int4": 4.6, "int8": 74.0, "fp8": 0.6}[quant_format.format]
    scales.copy_((draw(*scales.shape).float().sigmoid() + 0.5) * size / usual)
    return stack.experts


def _on_triton(tile: Tile) -> Any:
    from sennit.kernels.experts.triton_backend import TritonBackend

    return partial(fused_experts, backend=TritonBackend(tile))


def _on_grouped_mm_and_triton() -> Any:
    from sennit.kernels.dequantize.triton_kernels import dequantize
    from sennit.kernels.experts.triton_steps import TritonSteps

    return partial(fused_experts, backend=GroupedBackend(TritonSteps, dequantize))
