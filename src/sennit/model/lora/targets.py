"""Chooses the weights that get a low-rank update."""

import re
from collections.abc import Sequence
from typing import Any

from torch import nn

from sennit.core.weights import own_parameters
from sennit.errors import ModelError, OptionError
from sennit.model.dense_experts import is_dense_experts
from sennit.model.linear import is_linear, output_dim
from sennit.model.structure import find_experts
from sennit.model.towers import modules_in_towers

EXPERT_MATRICES = ("gate_up_proj", "up_proj", "down_proj")
ALL_LINEAR = "all-linear"


def choose_targets(model: nn.Module, names: Sequence[str] = (), towers: bool = False) -> list[str]:
    """The weights' full names. Without `towers`, none is in a part that runs only on images or sound."""
    usual, others, in_towers = _candidates(model)
    if not names:
        if not usual:
            raise ModelError(
                f"{type(model).__name__} has no attention, MLP or experts to adapt. Name layers with --lora-targets."
            )
        return usual + in_towers * towers
    allowed = usual + others + in_towers * towers
    chosen: list[str] = []
    for name in names:
        if name.lower().replace("_", "-") == ALL_LINEAR:
            chosen += [weight for weight in allowed if not _is_head_or_router(model, weight)]
            continue
        if not (found := [weight for weight in allowed if _is_named(model, weight, name)]):
            if any(_is_named(model, weight, name) for weight in in_towers):
                raise OptionError(
                    f"lora_targets names {name!r}, which is only in the vision tower. Add --train-vision."
                )
            known = sorted({weight.removesuffix(".weight").rpartition(".")[2] for weight in allowed})
            raise OptionError(
                f"lora_targets names {name!r}, but the model has no such layer to adapt. Use some of "
                f"{', '.join(known)}, or the name of a module that holds them."
            )
        chosen += found
    return list(dict.fromkeys(chosen))


def _is_head_or_router(model: Any, weight: str) -> bool:
    path = weight.rpartition(".")[0]
    module = model.get_submodule(path)
    holder = path.rpartition(".")[2]
    return module is model.get_output_embeddings() or _is_router(module) or holder in ("gate", "router")


def _candidates(model: nn.Module) -> tuple[list[str], list[str], list[str]]:
    """The language model's default targets, its others, and the towers'."""
    experts = {*find_experts(model), *(path for path, module in model.named_modules() if is_dense_experts(module))}
    beside_text = modules_in_towers(model)
    kinds = "(Attention|MLA|DeltaNet)$" if experts else "(Attention|MLA|DeltaNet|MLP)$"
    usual: list[str] = []
    others: list[str] = []
    in_towers: list[str] = []
    for path, module in model.named_modules():
        owner_path, _, name = path.rpartition(".")
        owner = model.get_submodule(owner_path)
        # PyTorch's own attention reads its layer's weight, and never calls the layer.
        if _is_one_matmul(module) and not isinstance(owner, nn.MultiheadAttention):
            # Mamba's fused kernels do the same with all but its first layer.
            is_mambas = name == "in_proj" and "Mamba" in type(owner).__name__
            is_usual = is_mambas or ".experts." in path or bool(re.search(kinds, type(owner).__name__))
            weights = [f"{path}.weight"]
        elif path in experts:
            is_usual = True
            weights = [f"{path}.{stack}" for stack in EXPERT_MATRICES if hasattr(module, stack)]
        else:
            is_usual = False
            weights = [f"{path}.weight"] * _is_router(module)
        (in_towers if module in beside_text else usual if is_usual else others).extend(weights)
    return usual, others, in_towers


def _is_one_matmul(module: nn.Module) -> bool:
    """A subclass with a forward of its own may not be, as DeepSeek-V4's grouped layer is not."""
    return is_linear(module) and bool(output_dim(module) or type(module).forward is nn.Linear.forward)


def _is_router(module: nn.Module) -> bool:
    weight = own_parameters(module).get("weight")
    is_matrix = weight is not None and weight.ndim == 2 and not is_linear(module)
    return is_matrix and bool(re.search("(Router|Gate|Gating)$", type(module).__name__))


def _is_named(model: nn.Module, weight: str, name: str) -> bool:
    if _is_router(model.get_submodule(weight.rpartition(".")[0])):
        # Adapting a router changes the routing, so it takes more than naming a module around it.
        return f".{weight}".endswith((f".{name}", f".{name}.weight"))
    # The experts' gate and up projections are one stack, which answers to either name.
    spellings = (weight.replace("gate_up_proj", each) for each in ("gate_up_proj", "gate_proj", "up_proj"))
    return any(f".{name}." in f".{spelling}." for spelling in spellings)
