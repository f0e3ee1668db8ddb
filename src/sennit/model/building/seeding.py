"""Initial weights for a model that has no files. Each module's come from the seed and its name alone."""

import zlib
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from sennit.core.randomness import seeded
from sennit.core.region import Region
from sennit.core.world import HOST
from sennit.errors import ModelError


class SeededWeights:
    def __init__(self, skeleton: nn.Module, seed: int) -> None:
        self._skeleton = skeleton
        self._seed = seed
        self._latest: dict[str, torch.Tensor] = {}

    def dtype(self, name: str) -> torch.dtype:
        return torch.float32

    def read(self, name: str, region: Region, stored: torch.Tensor) -> None:
        if name not in self._latest:
            self._latest = self._initial_values(name.rpartition(".")[0])
        whole = self._latest.pop(name)
        if whole.isnan().any():
            raise ModelError(f"The model does not say how to initialise {name}. Save it with weights, and open that.")
        region.take(whole, stored)

    def _initial_values(self, path: str) -> dict[str, torch.Tensor]:
        """One module's tensors are whole for a moment. All the others stay without values."""
        module = self._skeleton.get_submodule(path)
        empty = dict(module.named_parameters(recurse=False))
        for attribute, parameter in empty.items():
            setattr(module, attribute, nn.Parameter(torch.full(parameter.shape, torch.nan)))
        _initialise(self._skeleton, path, self._seed)
        tensors = [*module.named_parameters(path, recurse=False), *module.named_buffers(path, recurse=False)]
        for attribute, parameter in empty.items():
            setattr(module, attribute, parameter)
        return {name: tensor.detach() for name, tensor in tensors}


def initialise_buffers(model: nn.Module, seed: int) -> None:
    """Gives values to what files do not hold, such as RoPE's frequencies, as `from_pretrained` does."""
    owners = {path: module for path, module in model.named_modules() if list(module.buffers(recurse=False))}
    for module in owners.values():
        for attribute, buffer in list(module.named_buffers(recurse=False)):
            if buffer.is_meta:
                setattr(module, attribute, torch.zeros_like(buffer, device="cpu"))
    for path in owners:
        _initialise(model, path, seed)


@torch.no_grad()
def _initialise(model: nn.Module, path: str, seed: int) -> None:
    """Runs the family's initialiser on a module and then on each one above it, which may refine its children."""
    parts = path.split(".") if path else []
    chain: list[Any] = [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts) + 1)]
    with seeded(zlib.crc32(f"{seed} {path}".encode()), HOST):
        for depth in reversed(range(len(chain))):
            family = next(above for above in reversed(chain[: depth + 1]) if isinstance(above, PreTrainedModel))
            family._init_weights(chain[depth])
