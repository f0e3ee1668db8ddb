"""What has to be known of a model's LoRA adapter to give it back in peft's form, or merged. It needs no peft."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from sennit.checkpoint.gather import Fetch, Piece
from sennit.errors import ModelError
from sennit.kernels.adapted import factor_names
from sennit.weights import Weight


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

    def in_peft_form(self, tensors: Mapping[str, torch.Tensor], names: Mapping[str, str]) -> dict[str, torch.Tensor]:
        """Those of `tensors` that have one of `names`, renamed, and the factors in peft's shapes."""
        found = {name: tensors[name] for name in names if name in tensors}
        for weight in self.updates:
            for name, is_b in zip(factor_names(weight), (False, True), strict=True):
                if name in found and found[name].ndim == 3:
                    found[name] = unstacked(found[name], is_b)
        return {names[name]: tensor for name, tensor in found.items()}

    def merging(self, weights: Sequence[Weight], fetch: Fetch) -> tuple[list[Weight], Fetch]:
        """The weights of the plain model, and a fetch that adds the updates to them."""
        by_name = {weight.name: weight for weight in weights}
        for name in (name for weight in weights if len(weight.names) > 1 for name in weight.names):
            if name in self.updates:
                raise ModelError(f"{name} is tied to another weight, which a merge would change. Export the adapter.")

        def fetch_merged(piece: Piece, rank: int) -> torch.Tensor | None:
            if (name := piece.weight.name) not in self.updates:
                return fetch(piece, rank)
            # The sum is rounded once. A stack's factors have a row for each expert, as the stack has.
            terms = (by_name[each] for each in (name, *factor_names(name)))
            base, a, b = (fetch(Piece(weight, torch.float32, piece.rows), rank) for weight in terms)
            if base is None or a is None or b is None:
                return None
            scale, transposed = self.updates[name]
            return base.add_((a.mT @ b.mT if transposed else b @ a).mul_(scale)).to(piece.dtype)

        factors = {factor for name in self.updates for factor in factor_names(name)}
        return [weight for weight in weights if weight.name not in factors], fetch_merged


def stacked(factor: torch.Tensor, is_b: bool, experts: int) -> torch.Tensor:
    """peft keeps all experts' A as [experts * rank, in], and their B as [out, rank * experts]."""
    return (factor.unflatten(1, (-1, experts)).permute(2, 0, 1) if is_b else factor.unflatten(0, (experts, -1))).clone(
        memory_format=torch.contiguous_format
    )


def unstacked(factor: torch.Tensor, is_b: bool) -> torch.Tensor:
    return factor.permute(1, 2, 0).flatten(1) if is_b else factor.flatten(0, 1)
