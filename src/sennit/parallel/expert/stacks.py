"""What the kernel needs to know of a module of stacked experts, and whether it can stand in for that module."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from sennit.core.weights import Weight
from sennit.errors import ModelError
from sennit.kernels.experts.activation import recognise
from sennit.kernels.experts.function import fused_experts
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import ExpertsSpec, Routes, Stacks
from sennit.kernels.experts.operation import Experts
from sennit.kernels.packing import Packing
from sennit.kernels.table import Kernel, KernelTable
from sennit.model.adapted import factor_names, factors
from sennit.model.dense_experts import has_row_for_each_choice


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
        self.packings: tuple[Packing | None, ...] = ()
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
        self.packings = up.packing, down.packing
        experts, first, hidden = up.shape
        first, hidden = (hidden, first) if module.is_transposed else (first, hidden)
        low_ranks = [stacks.get(factor_names(name)[0]) for name in self.kernel_names[:2]]
        operation = Experts(
            torch.float32 if up.keep_in_fp32 else dtype,
            experts=-(-experts // ranks),
            hidden=hidden,
            first=first,
            width=down.shape[1 if module.is_transposed else 2],
            k=1 if self._has_norm else k,
            gate=self._activation.gate,
            trains=up.trainable or down.trainable,
            transposed=module.is_transposed,
            biased=module.has_bias,
            ranks=tuple(a.shape[1] if a else 0 for a in low_ranks) if any(low_ranks) else (),
            packings=self.packings if any(self.packings) else (),
        )
        self._kernel = kernels.kernel_for(operation)
        return operation

    @property
    def adds_gradients_in_gemm(self) -> bool:
        return self._kernel is not None and Experts.adds_gradients_in_gemm(self._kernel.candidate)

    def can_run_in_parts(self) -> bool:
        """Each call unpacks a packed stack, and makes a whole gradient for one that has no main gradient to add to."""
        return not any(self.packings) and all(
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
            tensors[f"{field}_a"], tensors[f"{field}_b"] = a, b
        stacks = Stacks(**tensors)
        main_grads = tuple(map(self.main_grads.get, self.kernel_names))
        spec = ExpertsSpec(
            self._activation,
            self._module.is_transposed,
            main_grads,
            needs_output or self._has_norm,
            packings=self.packings,
            dtype=self._kernel.operation.dtype if self._kernel and any(self.packings) else None,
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


def require_faithful(module: Any, path: str) -> None:
    """The flags of a class from elsewhere may not say all that its `forward` does, so the two are compared."""
    if type(module).__module__.startswith(("transformers.", "sennit.")) and "forward" not in vars(module):
        Stacked(module)
        return
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    # One expert's values serve for all, so that a large layer costs little.
    values = {id(p): nn.Parameter((random(1, *p.shape[1:]) * 0.2).expand(p.shape)) for p in module.parameters()}
    twin = copy.deepcopy(module, values)
    experts = len(twin.down_proj)
    hidden = random(6, twin.down_proj.shape[2 if twin.is_transposed else 1])
    inputs = hidden, random(6, experts).topk(min(2, experts)).indices, random(6, min(2, experts)).abs()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        ours, theirs = Stacked(twin)(*inputs), twin.forward(*inputs)
    if (ours - theirs).norm() > 1e-4 * theirs.norm():
        raise ModelError(
            f"The forward of {path} does more than its flags describe, so the expert kernel would give another "
            "result. Put the difference in _apply_gate, or use sennit.moe.MoE with your own expert module."
        )
