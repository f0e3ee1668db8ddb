"""The child process that runs trials. `child.py` starts it, and describes what the two say to each other."""

import json
import os
import pickle
import signal
import sys
import threading
from typing import Any

import torch

from sennit.kernels.selection.trial import Trials, Verdict


def main() -> None:
    # Libraries print to the standard output, so the answers get a copy of it that only this function has.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def say(message: Any) -> None:
        print(json.dumps(message), file=answers, flush=True)

    gpu, device, jobs = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.ones(1, device=device)
    trials = None
    for operation, name in jobs:
        if trials is None or trials.operation != operation:
            trials = None  # The last operation's tensors make room first.
            trials = Trials(operation, device)
        candidate = next(each for each in operation.candidates(gpu) if each.name == name)
        say("started")
        try:
            verdict = trials.judge(candidate)
        except torch.OutOfMemoryError:
            verdict = Verdict("not tried", reason="the GPU had too little free memory")
        except Exception as error:  # A compiler or a library can raise anything.
            last_line = str(error).strip().rpartition("\n")[2]
            verdict = Verdict("failed", reason=f"{type(error).__name__}: {last_line}")
        say(verdict)
        if device.type == "cuda":
            # After a bad access every later call fails too. This ends the process, and the next candidate gets another.
            torch.cuda.synchronize()


def _end_with_parent() -> None:
    """The parent holds the standard input open for as long as it lives."""
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
