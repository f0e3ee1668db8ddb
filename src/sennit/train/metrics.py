"""Writes a run's metrics: a JSON line a step, and the single numbers to any trackers."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from sennit.errors import StorageError
from sennit.train.trackers import Tracker


class Metrics:
    def __init__(self, file: Path, done: int, trackers: Sequence[Tracker] = ()) -> None:
        """Drops what an earlier attempt wrote after step `done`, for those steps will be taken again."""
        self._file = file
        self._trackers = trackers
        with file.open("a+b") as lines:
            lines.seek(0)
            lines.truncate(sum(map(len, takewhile(lambda line: _is_up_to(line, done), lines))))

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
        seconds = {f"seconds/{name}": value for name, value in metrics.get("seconds", {}).items()}
        numbers = {name: float(value) for name, value in (finite | seconds).items() if isinstance(value, int | float)}
        step = int(numbers.pop("step"))
        for tracker in self._trackers:
            tracker.log(step, numbers)

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()


def _is_up_to(line: bytes, step: int) -> bool:
    try:
        return line.endswith(b"\n") and json.loads(line)["step"] <= step
    except (ValueError, KeyError, TypeError):
        return False
