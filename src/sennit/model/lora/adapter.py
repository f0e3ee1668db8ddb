"""What has to be known of a model's LoRA adapter to give it back in peft's form, or merged. It needs no peft."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from sennit.model.lora.layers import factor_names


@dataclass(frozen=True)
class Adapter:
    """Plain values, so that a checkpoint can hold them. All keys are the engine's names for the weights."""

    config: dict[str, Any]
    names: dict[str, str]
    """The names in the PeftModel, in its order."""
    saved: dict[str, str]
    """The keys in the adapter's file."""
    updates: dict[str, tuple[float, bool]]
    """For each updated weight, the scale, and whether the weight is stored as [in, out]."""
    copies: dict[str, str] = field(default_factory=dict)
    """Further keys of the file, each with the key that it repeats. peft wants a tied weight under all its names."""

    def in_peft_form(self, tensors: Mapping[str, torch.Tensor], names: Mapping[str, str]) -> dict[str, torch.Tensor]:
        """Those of `tensors` that have one of `names`, renamed, and the factors in peft's shapes."""
        found = {name: tensors[name] for name in names if name in tensors}
        for weight in self.updates:
            for name, is_b in zip(factor_names(weight), (False, True), strict=True):
                if name in found and found[name].ndim == 3:
                    found[name] = unstacked(found[name], is_b)
        return {names[name]: tensor for name, tensor in found.items()}


def stacked(factor: torch.Tensor, is_b: bool, experts: int) -> torch.Tensor:
    """peft keeps all experts' A as [experts * rank, in], and their B as [out, rank * experts]."""
    return (factor.unflatten(1, (-1, experts)).permute(2, 0, 1) if is_b else factor.unflatten(0, (experts, -1))).clone(
        memory_format=torch.contiguous_format
    )


def unstacked(factor: torch.Tensor, is_b: bool) -> torch.Tensor:
    return factor.permute(1, 2, 0).flatten(1) if is_b else factor.flatten(0, 1)
