"""Runs trials in a child process, so that a crash, a hang or a failed compile costs only that candidate.

The child reads its jobs as a pickle. For each it prints "started" once the reference has run, and then the verdict,
each as a line of JSON. A child that dies or falls silent between those two lines has failed with that candidate. It is
ended, and a new one takes the jobs that are left.
"""

import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from typing import Any

import torch

from sennit.kernels.selection.trial import Verdict
from sennit.kernels.table import Gpu, Operation

Job = tuple[Operation, str]
"""An operation, and the name of one of its candidates."""
COMMAND = [sys.executable, "-m", "sennit.kernels.selection.worker"]
"""Not multiprocessing, which would run the user's script again."""
START_SECONDS = 120.0
"""For the child to import torch, perhaps from a slow network disk, and to run a reference."""
CANDIDATE_SECONDS = 90.0
"""For one candidate to compile and run. After that it counts as hung."""


def run_trials(jobs: Sequence[Job], gpu: Gpu, device: torch.device, seconds: float) -> Iterator[tuple[Job, Verdict]]:
    """Gives each job's verdict, in order. No job is begun after `seconds`."""
    deadline = time.monotonic() + seconds
    waiting = list(jobs)
    while waiting and time.monotonic() < deadline:
        with closing(_Child(waiting, gpu, device)) as child:
            yield from _verdicts_of(child, waiting, deadline)
    for job in waiting:
        yield job, Verdict("not tried", reason="the time for trials ran out")


def _verdicts_of(child: "_Child", waiting: list[Job], deadline: float) -> Iterator[tuple[Job, Verdict]]:
    """Takes jobs off `waiting`, until the child is of no more use."""
    is_fresh = True
    while waiting and time.monotonic() < deadline:
        if child.hear(START_SECONDS) is None:
            if is_fresh:
                # No candidate is to blame: the GPU takes no second process, say, or has no room for the reference.
                operation = waiting[0][0]
                while waiting and waiting[0][0] == operation:
                    yield waiting.pop(0), Verdict("not tried", reason=f"no trial could start: {child.fate()}")
            return
        is_fresh = False
        answer = child.hear(CANDIDATE_SECONDS)
        yield waiting.pop(0), Verdict(*answer) if answer else Verdict("failed", reason=child.fate())
        if not answer:
            return


class _Child:
    def __init__(self, jobs: Sequence[Job], gpu: Gpu, device: torch.device) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process: Any = subprocess.Popen(
            COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # So that its compilers end with it.
        )
        self._has_ended = False
        self._lines = queue.SimpleQueue[bytes]()
        threading.Thread(target=self._talk, args=[pickle.dumps((gpu, device, list(jobs)))], daemon=True).start()

    def _talk(self, request: bytes) -> None:
        with suppress(OSError, ValueError), self._process.stdout as answers:
            self._process.stdin.write(request)
            self._process.stdin.flush()
            for line in answers:
                self._lines.put(line)
        self._lines.put(b"")

    def hear(self, seconds: float) -> Any:
        """The next message. None if the child has ended, or has said nothing for that long."""
        with suppress(queue.Empty):
            while line := self._lines.get(timeout=seconds):
                with suppress(ValueError):  # A package may print something as it is imported.
                    return json.loads(line)
            self._has_ended = True
        return None

    def fate(self) -> str:
        """Why `hear` gave None."""
        if not self._has_ended:
            return "it hung"
        if (status := self._process.wait()) < 0:
            return f"it crashed with {signal.Signals(-status).name}"
        self._log.seek(0)
        return self._log.read().decode(errors="replace").strip().rpartition("\n")[2] or "it ended early"

    def close(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()
        self._log.close()
