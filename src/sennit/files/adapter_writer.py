"""Writes the files of an exported adapter."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from sennit.files.adapters import ADAPTER_CONFIG
from sennit.files.gather import Piece
from sennit.files.writers import ADAPTER_FILES, Writer
from sennit.model.lora.adapter import Adapter


@dataclass
class AdapterWriter(Writer):
    """peft reads one file, so the whole adapter is in memory."""

    replaces = ADAPTER_FILES

    adapter: Adapter

    def _in_file_form(self, values: Mapping[Piece, torch.Tensor]) -> dict[str, torch.Tensor]:
        tensors = {piece.weight.name: value for piece, value in values.items()}
        saved = self.adapter.in_peft_form(tensors, self.adapter.saved)
        return saved | {key: saved[original] for key, original in self.adapter.copies.items()}

    def _describe(self, written: Mapping[str, Mapping[str, int]]) -> Path:
        (self._draft / ADAPTER_CONFIG).write_text(json.dumps(self.adapter.config, indent=2))
        return self._draft / ADAPTER_CONFIG
