"""What the kernel needs to know of a module of stacked experts, and the call of that kernel."""

from collections.abc import Mapping
from typing import Any

import torch

from sennit.core.weights import Weight
from sennit.errors import ModelError
from sennit.kernels.dequantize.formats import QuantFormat
from sennit.kernels.experts.activation import recognise
from sennit.kernels.experts.function import fused_experts
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import ExpertsSpec, Routes, Stacks
from sennit.kernels.experts.operation import Experts
from sennit.kernels.table import Kernel, KernelTable
from sennit.model.dense_experts import has_row_for_each_choice
from sennit.model.lora.layers import factor_names, factors


class Stacked:
    def __init__(self, module: Any) -> None:
        self._module = module
        up = "gate_up_proj" if module.has_gate else "up_proj"
        self.kernel_names = [up, "down_proj", *([f"{up}_bias", "down_proj_bias"] if module.has_bias else [])]
        self._has_norm = getattr(module, "has_post_expert_norm", False)
        others = [name for name, _ in module.named_parameters() if name not in self.kernel_names]
        updates = [factor for name in self.kernel_names for factor in factor_names(name) if factor in others]
        self.common = [name for name in others if self._has_norm and module.get_parameter(name).ndim == 1]
        """The weights of a norm that all experts use."""
        own = [name for name in others if name not in self.common]
        self.names = self.kernel_names + (own if self._has_norm else updates)
        """All weights that have a row for each expert."""
        self.main_grads: dict[str, MainGrad] = {}
        self._kernel: Kernel | None = None
        self.quant_formats: tuple[QuantFormat | None, ...] = ()
        rows = module.down_proj.shape[:1]
        for name, parameter in module.named_parameters():
            if name not in self.common and (name not in self.names or parameter.shape[:1] != rows):
                raise ModelError(
                    f"{type(module).__name__} has a parameter {name}, which the experts interface does not describe. "
                    "Move it out of the experts, or use sennit.moe.MoE with your own expert module."
                )
        width = getattr(module, up).shape[2 if module.is_transposed else 1]
        self._activation = recognise(module._apply_gate if module.has_gate else module.act_fn, width, module)

    def join_table(
        self, kernels: KernelTable, stacks: Mapping[str, Weight], dtype: torch.dtype, ranks: int, k: int
    ) -> Experts:
        """From now on the table's kernel runs these experts. `stacks` are the records of `names`."""
        module = self._module
        up, down = (stacks[name] for name in self.kernel_names[:2])
        # With `qat` the kernel gets plain stacks, into which any adapter has been merged.
        self.quant_formats = tuple(None if stack.fake_quant else stack.quant_format for stack in (up, down))
        experts, first, hidden = up.shape
        first, hidden = (hidden, first) if module.is_transposed else (first, hidden)
        low_ranks = [stacks.get(factor_names(name)[0]) for name in self.kernel_names[:2]]
        is_merged = [
            a is not None and stack.fake_quant is not None for a, stack in zip(low_ranks, (up, down), strict=True)
        ]
        low_ranks = [None if merged else a for a, merged in zip(low_ranks, is_merged, strict=True)]
        operation = Experts(
            torch.float32 if up.keep_in_fp32 else dtype,
            experts=-(-experts // ranks),
            hidden=hidden,
            first=first,
            width=down.shape[1 if module.is_transposed else 2],
            k=1 if self._has_norm else k,
            gate=self._activation.gate,
            trains=up.trainable or down.trainable or any(is_merged),
            transposed=module.is_transposed,
            biased=module.has_bias,
            ranks=tuple(a.shape[1] if a else 0 for a in low_ranks) if any(low_ranks) else (),
            quant_formats=self.quant_formats if any(self.quant_formats) else (),
        )
        self._kernel = kernels.kernel_for(operation)
        return operation

    @property
    def adds_gradients_in_gemm(self) -> bool:
        return self._kernel is not None and Experts.adds_gradients_in_gemm(self._kernel.candidate)

    def can_run_in_parts(self) -> bool:
        """Each call dequantizes a quantized stack, and makes a whole gradient for one with no main gradient."""
        return not any(self.quant_formats) and all(
            name in self.main_grads or not getattr(self._module, name).requires_grad for name in self.kernel_names
        )

    def __call__(
        self,
        hidden: torch.Tensor,
        slots: torch.Tensor,
        top_k_weights: torch.Tensor,
        routed: int | None = None,
        needs_output: bool = True,
    ) -> torch.Tensor:
        tensors = {
            field: getattr(self._module, name) for field, name in zip(Stacks._fields, self.kernel_names, strict=False)
        }
        for field, name in zip(("up", "down"), self.kernel_names, strict=False):
            a, b = factors(self._module, name)
            if a is not None and has_row_for_each_choice(self._module):
                # Nothing tells peft that these stacks are transposed, so its factors have each other's parts.
                a, b = b.mT.contiguous(), a.mT.contiguous()
            tensors[f"{field}_a"] = a
            tensors[f"{field}_b"] = b
        stacks = Stacks(**tensors)
        main_grads = tuple(map(self.main_grads.get, self.kernel_names))
        spec = ExpertsSpec(
            self._activation,
            self._module.is_transposed,
            main_grads,
            needs_output or self._has_norm,
            quant_formats=self.quant_formats,
            dtype=self._kernel.operation.dtype if self._kernel and any(self.quant_formats) else None,
        )
        run = self._kernel.implementation if self._kernel else fused_experts
        if not self._has_norm:
            return run(hidden, slots, top_k_weights, stacks, spec, routed)
        # The norm needs each expert's output alone, so each choice goes through the kernel as a token of its own.
        routes = Routes.sort(slots.long(), len(stacks.up), int((slots < len(stacks.up)).sum()))
        weights = top_k_weights.flatten()[routes.slots, None]
        rows = run(hidden[routes.tokens], routes.experts[:, None], torch.ones_like(weights), stacks, spec, None)
        rows = self._module._apply_post_expert_norm(rows, routes.experts).float() * weights
        return torch.zeros_like(hidden, dtype=rows.dtype).index_add_(0, routes.tokens, rows).to(hidden.dtype)
