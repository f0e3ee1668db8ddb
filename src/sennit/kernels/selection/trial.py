"""Tries one candidate against its operation's reference, and times it."""

import statistics
import time
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from sennit.kernels.table import Candidate, Case, Operation

TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""The error that a row of a result may have, as a share of its norm. For 16 bits that is eight roundings."""
TIMED_RUNS = 5
DIRTY_BYTES = 2**30


class Verdict(NamedTuple):
    outcome: Literal["right", "wrong", "failed", "not tried"]
    """"failed" is an error, a crash or a hang. "not tried" says nothing of the candidate, and is never cached."""
    milliseconds: float = 0.0
    reason: str = ""


class Trials:
    """One operation's cases, with the reference's results for them."""

    def __init__(self, operation: Operation, device: torch.device) -> None:
        self.operation = operation
        self._device = device
        self._cases = list(operation.cases(device))
        reference = operation.reference()
        exact_type = operation.dtype if operation.is_exact else torch.float32
        self._expected = [_values(case.run(reference, exact_type)) for case in self._cases]

    def judge(self, candidate: Candidate) -> Verdict:
        implementation = candidate.load()
        tolerance = 0.0 if self.operation.is_exact else TOLERANCE[self.operation.dtype]
        for case, expected in zip(self._cases, self._expected, strict=True):
            first = self._run_on_dirty_memory(case, implementation)
            if difference := describe_difference(first, expected, tolerance):
                return Verdict("wrong", reason=f"{case.name}: {difference}")
            # Activation checkpointing runs a block twice, and the routers must see the same values both times.
            if not all(map(torch.equal, first, self._run_on_dirty_memory(case, implementation))):
                return Verdict("wrong", reason=f"{case.name}: two runs differ")
        seconds = [self._time(self._cases[0], implementation) for _ in range(TIMED_RUNS)]
        return Verdict("right", statistics.median(seconds) * 1000)

    def _run_on_dirty_memory(self, case: Case, implementation: Any) -> list[Tensor]:
        """The allocator is left with memory that is full of NaN, so that what a kernel fails to write shows."""
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
            torch.full((DIRTY_BYTES // 4,), torch.nan, device=self._device)
        return _values(case.run(implementation, self.operation.dtype))

    def _time(self, case: Case, implementation: Any) -> float:
        """By the host's clock, so that a candidate pays for its launches and its host synchronizations too."""
        synchronize = torch.get_device_module(self._device).synchronize
        synchronize()
        started = time.perf_counter()
        case.run(implementation, self.operation.dtype)
        synchronize()
        return time.perf_counter() - started


def describe_difference(results: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> str | None:
    """None if they agree. Each row is judged alone, so one wrong token or expert cannot hide among thousands."""
    if [each.shape for each in results] != [each.shape for each in expected]:
        return "the results have other shapes"
    for place, (ours, theirs) in enumerate(zip(results, expected, strict=True)):
        if torch.equal(ours.to(theirs.dtype), theirs):
            continue
        if tolerance == 0 or not theirs.is_floating_point():
            return f"result {place} is not exact"
        sizes = theirs.float().norm(dim=-1)
        errors = (ours.float() - theirs.float()).norm(dim=-1)
        # A row may be small because its terms cancel, so it is allowed a usual row's error too. A row of exact zeros,
        # such as an idle expert's gradient, is allowed none.
        usual = sizes.sum() / sizes.count_nonzero().clamp(min=1)
        allowed = tolerance * sizes.clamp(min=usual) * (sizes > 0)
        if wrong := int((~(errors <= allowed)).sum()):
            return f"result {place} is off in {wrong:,} of {sizes.numel():,} rows"
    return None


def _values(results: Sequence[Tensor]) -> list[Tensor]:
    return [each.detach() for each in results]
