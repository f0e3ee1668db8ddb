"""The folder that a run writes to."""

import json
import math
import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from sennit.errors import StorageError


class RunFolder:
    """Knows which entries belong to a run. Other files in the folder are never touched."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.model = path / "model"

    def entries(self) -> list[Path]:
        return [entry for entry in (self.metrics, self.model) if os.path.lexists(entry)]

    def check(self, overwrite: bool, inputs: Iterable[Path]) -> None:
        """Raises unless a run may start here. Changes nothing."""
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not os.path.isdir(nearest) or not os.access(nearest, os.W_OK | os.X_OK):
            raise StorageError(f"Cannot write to {self.path}: {nearest} is not a writable folder. Use another --out.")
        for entry in self.entries():
            if not overwrite:
                raise StorageError(
                    f"{self.path} already holds a run ({entry.name}). Use another --out, or --overwrite to replace it."
                )
            for path in inputs:
                if path.resolve().is_relative_to(entry.resolve()):
                    raise StorageError(f"--overwrite would delete {path}, which this run reads. Use another --out.")

    def start(self, overwrite: bool) -> None:
        if overwrite:
            for entry in self.entries():
                if entry.is_dir() and not entry.is_symlink():
                    shutil.rmtree(entry)
                else:
                    entry.unlink()
        self.path.mkdir(parents=True, exist_ok=True)
        # Fails if another run has taken the folder since the check.
        self.metrics.touch(exist_ok=False)

    def record(self, metrics: Mapping[str, object]) -> None:
        # JSON has no NaN or infinity, and a skipped step has them.
        finite = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in metrics.items()
        }
        with self.metrics.open("a") as file:
            file.write(json.dumps(finite) + "\n")
