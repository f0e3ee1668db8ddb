"""Writes the files of an exported model or adapter."""

import copy
import json
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from sennit.errors import StorageError
from sennit.hf.adapters import Adapter
from sennit.hf.files import INDEX, SINGLE
from sennit.weights import Weight

ADAPTER_CONFIG, ADAPTER_FILE = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_FILES = r"adapter_(config\.json|model\.safetensors)"


class Writer:
    """Nothing in the folder changes until every file has been written."""

    replaces: str
    """A pattern for the files of an earlier export."""
    _draft: Path | None = None

    def __init__(self, folder: Path, dtype: torch.dtype) -> None:
        self._folder, self._dtype = folder, dtype

    def start(self, overwrite: bool) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._earlier = [path for path in self._folder.iterdir() if re.fullmatch(self.replaces, path.name)]
        if (self._earlier or (self._folder / "config.json").exists()) and not overwrite:
            raise StorageError(f"{self._folder} already holds a model. Export elsewhere, or pass overwrite=True.")
        self._draft = Path(tempfile.mkdtemp(prefix=".export-", dir=self._folder))

    def add(self, layer: list[Weight], wholes: list[torch.Tensor]) -> None:
        # Buffers, such as a router's selection bias, need all their digits.
        pairs = zip(layer, wholes, strict=True)
        self._add({w: whole.to(self._dtype) if w.is_parameter and not w.keeps_digits else whole for w, whole in pairs})

    def finish(self) -> None:
        assert self._draft is not None
        # Without this file, a half-replaced model cannot be loaded by mistake.
        last = self._describe(self._draft)
        for path in sorted(self._earlier, key=lambda path: path.name not in (last.name, SINGLE)):
            path.unlink()
        for path in sorted(self._draft.iterdir(), key=lambda path: path == last):
            shutil.copymode(last, path)
            os.replace(path, self._folder / path.name)

    def discard(self) -> None:
        if self._draft is not None:
            shutil.rmtree(self._draft, ignore_errors=True)

    def _save(self, tensors: dict[str, torch.Tensor], file: str) -> None:
        assert self._draft is not None
        try:
            # safetensors refuses views that overlap or are strided.
            separate = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
            save_file(separate, self._draft / file, {"format": "pt"})
        except SafetensorError as error:
            raise StorageError(f"Cannot write {self._folder / file}: {error}. Is the disk full?") from None

    def _add(self, wholes: dict[Weight, torch.Tensor]) -> None:
        raise NotImplementedError

    def _describe(self, draft: Path) -> Path:
        """Writes what is left. Returns the file that a loader starts from."""
        raise NotImplementedError


class ModelWriter(Writer):
    # transformers would put an adapter that was left in the folder on top of the model.
    replaces = rf"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|{ADAPTER_FILES}"

    def __init__(self, folder: Path, dtype: torch.dtype, skeleton: Any, shards: int) -> None:
        super().__init__(folder, dtype)
        self._skeleton = skeleton
        self._names = (f"model-{number:05}-of-{shards:05}.safetensors" for number in range(1, shards + 1))
        self._index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}

    def _add(self, wholes: dict[Weight, torch.Tensor]) -> None:
        is_stock = isinstance(self._skeleton, PreTrainedModel)
        tied, tensors = self._skeleton.all_tied_weights_keys if is_stock else {}, dict[str, torch.Tensor]()
        for weight, whole in wholes.items():
            tensors |= dict.fromkeys([name for name in weight.names if name not in tied] or [weight.name], whole)
        if is_stock:
            tensors = revert_weight_conversion(self._skeleton, tensors)
        self._save(tensors, file := next(self._names))
        self._index["weight_map"].update(dict.fromkeys(tensors, file))
        self._index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())

    def _describe(self, draft: Path) -> Path:
        (draft / INDEX).write_text(json.dumps(self._index, indent=2))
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

    def __init__(self, folder: Path, dtype: torch.dtype, adapter: Adapter) -> None:
        super().__init__(folder, dtype)
        self._adapter, self._tensors = adapter, dict[str, torch.Tensor]()

    def _add(self, wholes: dict[Weight, torch.Tensor]) -> None:
        self._tensors |= {weight.name: whole for weight, whole in wholes.items()}

    def _describe(self, draft: Path) -> Path:
        self._save(self._adapter.in_peft_form(self._tensors, self._adapter.saved), ADAPTER_FILE)
        (draft / ADAPTER_CONFIG).write_text(json.dumps(self._adapter.config, indent=2))
        return draft / ADAPTER_CONFIG
