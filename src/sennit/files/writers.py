"""Writes the files of an exported model or adapter."""

import copy
import json
import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import PreTrainedModel

from sennit.core.progress import note_file_progress
from sennit.core.world import World
from sennit.errors import StorageError
from sennit.files.gather import Piece
from sennit.files.reading import INDEX, SINGLE
from sennit.files.shards import Shard, in_file_form, plan_shards
from sennit.model.adapter import Adapter

ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_FILES = r"adapter_(config\.json|model\.safetensors)"


class Writer:
    """Ranks write into a hidden draft. Nothing in the folder changes until every file has been written."""

    replaces: str
    """A pattern for the files of an earlier export."""
    shards: dict[str, Shard]
    """By the name of the file."""
    _draft: Path

    def __init__(self, folder: Path, dtype: torch.dtype, world: World) -> None:
        self._folder, self._dtype, self._world = folder, dtype, world
        self._written: dict[str, dict[str, int]] = {}
        """For each of this rank's files, the bytes of each tensor."""

    def start(self, overwrite: bool) -> list[int]:
        """A collective. Returns the ranks that can write, which are those that see the draft that rank 0 makes."""
        name = None
        with self._world.together():
            if self._world.rank == 0:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._earlier = [path for path in self._folder.iterdir() if re.fullmatch(self.replaces, path.name)]
                if (self._earlier or (self._folder / "config.json").exists()) and not overwrite:
                    raise StorageError(
                        f"{self._folder} already holds a model. Export elsewhere, or pass overwrite=True."
                    )
                name = Path(tempfile.mkdtemp(prefix=".export-", dir=self._folder)).name
        self._draft = self._folder / self._world.gather_objects(name)[0]
        sees_draft = self._world.gather_objects(os.access(self._draft, os.W_OK))
        return [rank for rank, sees in enumerate(sees_draft) if sees or rank == 0]

    def write(self, file: str, values: Mapping[Piece, torch.Tensor]) -> None:
        tensors = self._in_file_form(values)
        try:
            # safetensors refuses views that overlap or are strided.
            separate = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
            save_file(separate, self._draft / file, {"format": "pt"})
        except SafetensorError as error:
            raise StorageError(f"Cannot write {self._folder / file}: {error}. Is the disk full?") from None
        self._written[file] = {name: tensor.nbytes for name, tensor in tensors.items()}
        note_file_progress()

    def finish(self) -> None:
        """A collective."""
        written = {file: sizes for each in self._world.gather_objects(self._written) for file, sizes in each.items()}
        with self._world.together():
            if self._world.rank == 0:
                self._publish({file: written[file] for file in self.shards})

    def discard(self) -> None:
        if self._world.rank == 0:
            shutil.rmtree(self._draft, ignore_errors=True)

    def _publish(self, written: Mapping[str, Mapping[str, int]]) -> None:
        # Without this file, a half-replaced model cannot be loaded by mistake.
        last = self._describe(written)
        # By name, because a shared disk's listing may lag. A file that is missing shows before anything is replaced.
        files = sorted({*self._draft.iterdir(), *(self._draft / file for file in written)}, key=last.__eq__)
        for path in files:
            shutil.copymode(last, path)
        for path in sorted(self._earlier, key=lambda path: path.name not in (last.name, SINGLE)):
            path.unlink()
            note_file_progress()
        for path in files:
            os.replace(path, self._folder / path.name)
            note_file_progress()

    def _in_file_form(self, values: Mapping[Piece, torch.Tensor]) -> dict[str, torch.Tensor]:
        raise NotImplementedError

    def _describe(self, written: Mapping[str, Mapping[str, int]]) -> Path:
        """Writes what is left. Returns the file that a loader starts from."""
        raise NotImplementedError


class ModelWriter(Writer):
    # transformers would put an adapter that was left in the folder on top of the model.
    replaces = rf"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|{ADAPTER_FILES}"

    def __init__(self, folder: Path, dtype: torch.dtype, world: World, weights: Sequence[Piece], skeleton: Any) -> None:
        super().__init__(folder, dtype, world)
        self._skeleton, shards = skeleton, plan_shards(skeleton, weights)
        self.shards = {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}

    def _in_file_form(self, values: Mapping[Piece, torch.Tensor]) -> dict[str, torch.Tensor]:
        return in_file_form(self._skeleton, values)

    def _describe(self, written: Mapping[str, Mapping[str, int]]) -> Path:
        draft, total = self._draft, sum(sum(sizes.values()) for sizes in written.values())
        files = {name: file for file, sizes in written.items() for name in sizes}
        (draft / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))
        if isinstance(self._skeleton, PreTrainedModel):
            config = copy.deepcopy(self._skeleton.config)
            config.architectures, config.dtype = [type(self._skeleton).__name__], self._dtype
            config.save_pretrained(draft)
            if self._skeleton.can_generate():
                self._skeleton.generation_config.to_json_file(draft / "generation_config.json")
        return draft / INDEX


class AdapterWriter(Writer):
    """peft reads one file, so the whole adapter is in memory."""

    replaces = ADAPTER_FILES

    def __init__(
        self, folder: Path, dtype: torch.dtype, world: World, weights: Sequence[Piece], adapter: Adapter
    ) -> None:
        super().__init__(folder, dtype, world)
        self._adapter = adapter
        self.shards = {ADAPTER_FILE: [piece for piece in weights if piece.weight.name in adapter.saved]}

    def _in_file_form(self, values: Mapping[Piece, torch.Tensor]) -> dict[str, torch.Tensor]:
        tensors = {piece.weight.name: value for piece, value in values.items()}
        return self._adapter.in_peft_form(tensors, self._adapter.saved)

    def _describe(self, written: Mapping[str, Mapping[str, int]]) -> Path:
        (self._draft / ADAPTER_CONFIG).write_text(json.dumps(self._adapter.config, indent=2))
        return self._draft / ADAPTER_CONFIG
