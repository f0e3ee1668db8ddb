"""An RMS norm with candidates that go wrong in each way, all of them faster than the right ones."""

import os
import signal
import time
from dataclasses import dataclass
from functools import partial

import torch

from sennit.kernels.norm.operation import RMSNorm
from sennit.kernels.norm.reference import reference_rms_norm
from sennit.kernels.table import Candidate


def wrong_in_one_row(input, *rest):
    output = reference_rms_norm(input, *rest)
    return torch.cat([output[:, :-1], 1.1 * output[:, -1:]], dim=1)


def wrong_in_backward(input, weight, *rest):
    return reference_rms_norm(input, 2 * weight - weight.detach(), *rest)


def unsteady(input, *rest):
    return reference_rms_norm(input, *rest) * (1 + 1e-6 * torch.rand_like(input))


def slowly(seconds, *arguments):
    time.sleep(seconds)
    return reference_rms_norm(*arguments)


LOADS = {
    "wrong in one row": lambda: wrong_in_one_row,
    "wrong in backward": lambda: wrong_in_backward,
    "unsteady": lambda: unsteady,
    "does not compile": lambda: __import__("no_such_compiler"),
    "crashes": lambda: lambda *_: os.kill(os.getpid(), signal.SIGSEGV),
    "hangs": lambda: partial(slowly, 3600),
    "slow": lambda: partial(slowly, 0.1),
    "quick": lambda: partial(slowly, 0.02),
}


@dataclass(frozen=True)
class PlantedNorm(RMSNorm):
    planted: tuple[str, ...] = tuple(LOADS)

    def plain(self):
        return Candidate("plain", "torch", lambda: partial(slowly, 0.06))

    def faster(self, gpu):
        return [Candidate(name, "library", LOADS[name]) for name in self.planted]
