"""Writes a run's metrics: a JSON line a step and, when asked, TensorBoard's events."""

import json
import math
import os
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from sennit.errors import StorageError


class Metrics:
    def __init__(self, file: Path, done: int, tensorboard: Path | None = None) -> None:
        """Drops what an earlier attempt wrote after step `done`, for those steps will be taken again."""
        self._file = file
        self._board = None
        with file.open("a+b") as lines:
            lines.seek(0)
            lines.truncate(sum(map(len, takewhile(lambda line: _is_up_to(line, done), lines))))
        if tensorboard is not None:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(tensorboard, purge_step=done + 1 if done else None)

    def record(self, metrics: Mapping[str, Any], durable: bool = False) -> None:
        """A line that a checkpoint follows must be durable, or a power cut would leave a gap."""
        # JSON has no NaN or infinity, and a skipped step has them.
        finite = {
            name: None if isinstance(value, float) and not math.isfinite(value) else value
            for name, value in metrics.items()
        }
        try:
            with self._file.open("a") as file:
                file.write(json.dumps(finite) + "\n")
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError as error:
            raise StorageError(
                f"Cannot write {self._file}: {error.strerror}. Make room, and the same command resumes the run."
            ) from None
        if self._board is not None:
            seconds = {f"seconds/{name}": value for name, value in metrics.get("seconds", {}).items()}
            for name, value in (finite | seconds).items():
                if name != "step" and isinstance(value, int | float):
                    self._board.add_scalar(name, value, finite["step"])
            if durable:
                self._board.flush()

    def close(self) -> None:
        if self._board is not None:
            self._board.close()


def _is_up_to(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except (ValueError, KeyError, TypeError):
        return False
