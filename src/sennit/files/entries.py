"""The tensors in a model's safetensors files. Each header is parsed once, and only wanted rows are read."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from sennit.errors import ModelError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
TYPES = FLOATS | {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2, "F8_E8M0": torch.float8_e8m0fnu}
TYPES |= {"BOOL": torch.bool, "C64": torch.complex64}
TYPES |= {f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)}
TYPES |= {f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)}


@dataclass(frozen=True)
class Entry:
    """One tensor in one file."""

    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    offset: int

    def read(self, rows: range | None = None) -> torch.Tensor:
        """A run along the first dimension, or all. It is not memory-mapped, so no page stays with the process."""
        values = torch.empty(self.shape if rows is None else (len(rows), *self.shape[1:]), dtype=TYPES[self.dtype])
        if not values.numel():
            return values
        with open(self.file, "rb") as file:
            file.seek(self.offset + (0 if rows is None else rows.start * math.prod(self.shape[1:]) * values.itemsize))
            if file.readinto(values.view(-1).view(torch.uint8).numpy().data) != values.nbytes:
                raise ModelError(f"{self.file} has been cut short since it was opened. Download or copy it again.")
        return values


def entries_of(path: Path) -> list[Entry]:
    try:
        # The library checks the header against the file, but does not tell where a tensor lies.
        with safe_open(path, "pt"), path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is damaged or cut short ({error}). Download or copy it again.") from None
    header.pop("__metadata__", None)
    return [
        Entry(path, key, tuple(it["shape"]), it["dtype"], start + it["data_offsets"][0]) for key, it in header.items()
    ]


def find_file(name: str, file: str, hub: dict[str, Any]) -> Path | None:
    try:
        path = cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
    except OSError as error:
        raise ModelError(f"Cannot get {file} of {name}: {' '.join(str(error).split())[:300]}") from None
    return Path(path) if path else None


def weight_paths(name: str, hub: dict[str, Any]) -> list[Path]:
    """There are none for a folder with no weights at all."""
    if single := find_file(name, SINGLE, hub):
        return [single]
    if index := find_file(name, INDEX, hub):
        try:
            files = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ModelError(f"{index} is damaged ({error}). Download or save the model again.") from None
        shards = {file: find_file(name, file, hub) for file in files}
        if lost := [file for file, path in shards.items() if path is None]:
            raise ModelError(f"{name} lacks {', '.join(lost)}, which {INDEX} lists. Download or copy the model again.")
        return [path for path in shards.values() if path]
    folder = Path(name, hub.get("subfolder", ""))
    strays = sorted(path.name for path in folder.glob("*") if path.suffix in (".safetensors", ".bin", ".pt", ".gguf"))
    if strays or not folder.is_dir():
        found = f", only {strays[0]}" if strays else ""
        raise ModelError(
            f"{name} has no {SINGLE} or {INDEX}{found}. Load it with from_pretrained, and pass that to parallelize "
            "or save it again with save_pretrained."
        )
    return []
