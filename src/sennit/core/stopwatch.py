"""Adds up where the time goes."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from sennit.core.phases import WAIT

# The stopwatch whose phase is running. Not thread-local, because on a GPU backward runs in a thread of autograd's.
_running: "Stopwatch | None" = None


def waiting_for_peers() -> AbstractContextManager[None]:
    """Counts the body as the running step's exposed wait: time in which this rank computes nothing.

    Put it around a blocking collective, or around `work.wait()`. On a GPU that is how long the stream stands still.
    """
    return nullcontext() if _running is None else _running.waiting()


class Stopwatch:
    """Phases may nest, and time counts for the innermost. On a GPU it is the device's time, read only in `take`."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._marks: list[tuple[str | None, Any]] = []
        self._waits: list[tuple[Any, Any]] = []
        self._is_waiting = False

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        global _running
        outer_phase = self._marks[-1][0] if self._marks else None
        self._marks.append((phase, self._now()))
        outer_stopwatch = _running
        _running = self
        try:
            yield
        finally:
            _running = outer_stopwatch
            self._marks.append((outer_phase, self._now()))

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """The time still counts for its phase too. A wait inside another counts once."""
        if self._is_waiting:
            yield
            return
        self._is_waiting = True
        start = self._now()
        try:
            yield
        finally:
            self._is_waiting = False
            self._waits.append((start, self._now()))

    def take(self) -> dict[str, float]:
        """The seconds of each phase since the last call and, as "wait", how many of them went to waiting for peers."""
        marks = self._marks
        waits = self._waits
        self._marks = []
        self._waits = []
        if self._on_gpu and marks:
            # Every wait lies inside a phase, so it has ended by then too.
            marks[-1][1].synchronize()
        seconds: dict[str, float] = defaultdict(float)
        for (phase, start), (_, end) in itertools.pairwise(marks):
            if phase is not None:
                seconds[phase] += self._between(start, end)
        return {**seconds, WAIT: sum((self._between(start, end) for start, end in waits), 0.0)}

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _between(self, start: Any, end: Any) -> float:
        return start.elapsed_time(end) / 1000 if self._on_gpu else end - start
