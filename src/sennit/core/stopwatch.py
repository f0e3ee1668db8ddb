"""Adds up where the time goes."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    """Phases may nest, and time counts for the innermost. On a GPU it is the device's time, read only in `take`."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[tuple[str | None, Any]] = []

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        outer = self._marks[-1][0] if self._marks else None
        self._mark(phase)
        try:
            yield
        finally:
            self._mark(outer)

    def take(self) -> dict[str, float]:
        """The seconds of each phase since the last call."""
        marks, self._marks = self._marks, []
        if self._on_gpu and marks:
            marks[-1][1].synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (phase, start), (_, end) in itertools.pairwise(marks):
            if phase is not None:
                seconds[phase] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        return dict(seconds)

    def _mark(self, phase: str | None) -> None:
        now: Any = torch.cuda.Event(enable_timing=True) if self._on_gpu else time.perf_counter()
        if self._on_gpu:
            now.record()
        self._marks.append((phase, now))
