"""Writes the files of an exported adapter, in the form that its family's loaders read."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from sennit.files.adapter_forms import family_of, files_of
from sennit.files.adapters import ADAPTER_CONFIG
from sennit.files.gather import Piece
from sennit.files.writers import ADAPTER_FILES, Writer
from sennit.model.lora.adapter import Adapter


@dataclass
class AdapterWriter(Writer):
    """peft reads one file, so the whole adapter is in memory."""

    replaces = ADAPTER_FILES

    adapter: Adapter
    skeleton: Any

    def start(self, overwrite: bool) -> list[int]:
        """Rank 0 writes, since it publishes the files that it finds, and a shared disk's listing may lag."""
        super().start(overwrite)
        return [0]

    def write(self, file: str, values: Mapping[Piece, torch.Tensor]) -> None:
        """Writes the config too, since that depends on the factors' shapes."""
        tensors = {piece.weight.name: value for piece, value in values.items()}
        for subfolder, contents in files_of(self.adapter, tensors, family_of(self.skeleton)).items():
            (self._draft / subfolder).mkdir(exist_ok=True)
            self._save(Path(subfolder, file).as_posix(), contents.tensors)
            (self._draft / subfolder / ADAPTER_CONFIG).write_text(json.dumps(contents.config, indent=2))

    def _describe(self, written: Mapping[str, Mapping[str, int]]) -> Path:
        return self._draft / ADAPTER_CONFIG
