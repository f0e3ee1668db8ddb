"""What a model from `open_model` knows of where its values are."""

import copy
from typing import Any

import torch
from torch import nn

from sennit.core.weights import Source
from sennit.model.building.resizing import Grown


class Origin:
    """Where an opened model's weights will come from. It goes by module, so wrapping or renaming is safe."""

    def __init__(
        self, model: Any, files: Any, seeded: Source, dtype: torch.dtype, commit: str | None, opened_from: Any = None
    ) -> None:
        """`files` is a `Source` that can say whether it has a name, or None."""
        self.opened_from = opened_from
        """The folder or Hub model, for an export."""
        self.paths = {module: path for path, module in model.named_modules()}
        self.files = files
        self.usual_dtype = dtype
        self.commit = commit
        """Of a model from the Hub."""
        self._seeded = seeded
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self.shapes_in_source: dict[str, torch.Size] = {}
        """Of the tables that have been resized since."""

    def in_files(self, name: str) -> bool:
        return self.files is not None and name in self.files

    def source(self, name: str) -> Source:
        source = self.files if self.in_files(name) else self._seeded
        shape = self.shapes_in_source.get(name)
        return source if shape is None else Grown(source, shape, self.in_files(name))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        twin = copy.copy(self)
        memo[id(self)] = twin
        twin.paths = copy.deepcopy(self.paths, memo)
        twin.shapes = dict(self.shapes)
        twin.shapes_in_source = dict(self.shapes_in_source)
        return twin


def find_origins(model: nn.Module) -> dict[nn.Module, tuple[Origin, str]]:
    """For each module that came from `open_model`, its origin and its path there."""
    origins = {vars(module).get("_sennit_origin") for module in model.modules()}
    return {module: (origin, path) for origin in origins if origin for module, path in origin.paths.items()}


def opened_from(model: Any) -> Any:
    """The source of a model that `open_model` gave, and not of one that merely holds such a model."""
    origin = vars(model).get("_sennit_origin") if model is not None else None
    return origin.opened_from if origin and origin.paths.get(model) == "" else None


def was_loaded_into(model: nn.Module) -> bool:
    return any(vars(module).get("_sennit_loaded_into") for module in model.modules())


def loaded_from_adapter(module: nn.Module) -> set[str]:
    """The module's own parameters and buffers whose values an adapter's file has replaced."""
    return vars(module).get("_sennit_from_adapter", set())
