"""Fills an engine's table of kernels, with the same choice on every rank.

With `kernels="auto"` the ranks pool the verdicts that their caches hold. Those that have the same kind of GPU share out
the trials that are still missing. Each operation then takes the fastest candidate that is right on every kind.

A trial that cannot run never grants a faster kernel: with no verdict, an operation keeps PyTorch's own operators.
"""

import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from sennit.core.world import World
from sennit.errors import OptionError
from sennit.kernels.selection.cache import read_verdict, write_verdict
from sennit.kernels.selection.child import Job, run_trials
from sennit.kernels.selection.trial import Verdict
from sennit.kernels.table import Candidate, Gpu, KernelTable, Operation

TRIAL_SECONDS = 120.0
NOT_TRIED = Verdict("not tried")
FIRST_SOURCES = ("triton", "torch")


class Selection:
    """Every rank makes the same calls."""

    def __init__(self, table: KernelTable, mode: str, world: World) -> None:
        """`mode` is the option `kernels`."""
        self.table = table
        self._mode = mode
        self._world = world
        self._verdicts: dict[tuple[Gpu, Job], Verdict] = {}
        self.gpus: list[Gpu] = []
        """Each rank's. On the CPU there are none, and nothing is chosen."""
        self.candidates: dict[Operation, list[Candidate]] = {}
        self.chosen: dict[Operation, Candidate] = {}
        if world.device.type != "cuda":
            return
        # The stages of a pipeline have different operations, and machines may have different packages.
        everyone = world.gather_objects((Gpu.of(world.device), list(table.kernels)))
        self.gpus = [gpu for gpu, _ in everyone]
        operations = dict.fromkeys(operation for _, its_operations in everyone for operation in its_operations)
        here = {operation: operation.candidates(self.gpus[world.rank]) for operation in operations}
        names = world.gather_objects({operation: {each.name for each in here[operation]} for operation in operations})
        for operation in operations:
            common = set.intersection(*(its_names[operation] for its_names in names))
            self.candidates[operation] = [each for each in here[operation] if each.name in common]

    def choose(self, afresh: bool = False, seconds: float | None = None) -> None:
        """With `afresh` the cache is not read. `seconds` bounds the time for trials."""
        if self._mode == "auto" and self.gpus:
            self._try(self._jobs(), afresh, seconds or TRIAL_SECONDS)
        for operation in self.candidates:
            self._take(operation, self._best(operation))

    def record(self) -> dict[str, Any]:
        """The choice in plain values, for a checkpoint."""
        names = {str(operation): candidate.name for operation, candidate in self.chosen.items()}
        return {"gpus": sorted({gpu.name for gpu in self.gpus}), "kernels": names}

    def restore(self, record: Mapping[str, Any] | None) -> None:
        """Goes back to a checkpoint's choice, since kernels that are both right still round differently.

        That is done only on the same kinds of GPU, and for candidates that pass their trials here too.
        """
        if self._mode != "auto" or not self.gpus or not record or record["gpus"] != self.record()["gpus"]:
            return
        earlier = {
            operation: candidate
            for operation, candidates in self.candidates.items()
            for candidate in candidates
            if candidate.name == record["kernels"].get(str(operation)) and candidate != self.chosen[operation]
        }
        self._try([(operation, candidate.name) for operation, candidate in earlier.items()], False, TRIAL_SECONDS)
        for operation, candidate in earlier.items():
            if self._may_take(operation, candidate):
                self._take(operation, candidate)

    def verdict(self, operation: Operation, candidate: Candidate) -> Verdict:
        """The worst of the kinds of GPU."""
        verdicts = [self._verdicts.get((gpu, (operation, candidate.name)), NOT_TRIED) for gpu in self.gpus]
        order = ["right", "not tried", "failed", "wrong"]
        return max(verdicts, key=lambda each: (order.index(each.outcome), each.milliseconds))

    def _take(self, operation: Operation, candidate: Candidate) -> None:
        self.chosen[operation] = candidate
        if operation in self.table.kernels:
            self.table.kernels[operation].take(candidate)

    def _best(self, operation: Operation) -> Candidate:
        candidates = self.candidates[operation]
        if self._mode != "auto":
            return next(each for source in (self._mode, "torch") for each in candidates if each.source == source)
        if right := [each for each in candidates if self.verdict(operation, each).outcome == "right"]:
            return min(right, key=lambda each: self.verdict(operation, each).milliseconds)
        return next((each for each in candidates if self._may_take(operation, each)), candidates[-1])

    def _may_take(self, operation: Operation, candidate: Candidate) -> bool:
        outcome = self.verdict(operation, candidate).outcome
        return outcome == "right" or (outcome == "not tried" and candidate.source == "torch")

    def _jobs(self) -> list[Job]:
        """Time may run out, so every operation's likeliest candidates come before any operation's others."""
        likeliest: list[Job] = []
        others: list[Job] = []
        for operation, candidates in self.candidates.items():
            firsts = [next((each for each in candidates if each.source == source), None) for source in FIRST_SOURCES]
            likeliest += [(operation, each.name) for each in firsts if each]
            others += [(operation, each.name) for each in candidates if each not in firsts]
        return likeliest + others

    def _try(self, jobs: Sequence[Job], afresh: bool, seconds: float) -> None:
        world = self._world
        gpu = self.gpus[world.rank]
        cached = {(gpu, job): verdict for job in jobs if not afresh and (verdict := read_verdict(gpu, job))}
        self._verdicts |= world.gather_dicts(cached)
        missing = [job for job in jobs if self._verdicts.get((gpu, job), NOT_TRIED).outcome == "not tried"]
        alike = [rank for rank, its_gpu in enumerate(self.gpus) if its_gpu == gpu]
        mine = missing[alike.index(world.rank) :: len(alike)]
        found = {}
        if mine:
            self._show(f"Trying kernels on the {gpu.name}. That takes about two minutes, and is cached.")
            torch.cuda.empty_cache()
        for number, (job, verdict) in enumerate(run_trials(mine, gpu, world.device, seconds), start=1):
            found[gpu, job] = verdict
            write_verdict(gpu, job, verdict)
            self._show(f"  {number}/{len(mine)} {job[0].name}, {job[1]}: {describe(verdict)}")
        self._verdicts |= world.gather_dicts(found)
        for job in missing:
            write_verdict(gpu, job, self._verdicts[gpu, job])

    def _show(self, line: str) -> None:
        if self._world.rank == 0:
            print(line, file=sys.stderr, flush=True)


def describe(verdict: Verdict) -> str:
    if verdict.outcome == "right":
        return f"right, {verdict.milliseconds:.3f} ms"
    return f"{verdict.outcome} ({verdict.reason})" if verdict.reason else verdict.outcome


def require_triton(device: torch.device) -> None:
    if device.type != "cuda" or Gpu.of(device).capability < (8, 0):
        raise OptionError(
            f"kernels='triton' needs a CUDA GPU of compute capability 8.0 or more, and {device} is not one. "
            "Use kernels='auto'."
        )
    if not Gpu.of(device).runs_triton:
        raise OptionError("kernels='triton' needs Triton. Install sennit[triton], or use kernels='auto'.")
