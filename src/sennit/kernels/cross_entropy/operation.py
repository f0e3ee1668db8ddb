"""The softmax of a head's loss, as an entry in the table of kernels. An implementation is a subclass of `Softmax`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sennit.kernels.cross_entropy.softmax import CompiledSoftmax, LogitTransform, Softmax
from sennit.kernels.table import Candidate, Case, Gpu, Operation, random_values

TRIAL_LOGITS = 2**26


@dataclass(frozen=True)
class CrossEntropy(Operation):
    name = "cross-entropy"
    vocabulary: int
    """On the rank that holds the most."""
    biased: bool = False

    def plain(self) -> Candidate:
        return Candidate("operators", "torch", lambda: Softmax)

    def faster(self, gpu: Gpu) -> list[Candidate]:
        compiled = [
            Candidate("triton", "triton", _on_triton),
            Candidate("inductor", "inductor", lambda: CompiledSoftmax),
        ]
        return compiled if gpu.runs_triton else []

    def cases(self, device: torch.device) -> Iterator[Case]:
        """What a model does to its logits shows only in a pass, so each kind is tried."""
        yield Case("a chunk", self._case(device, min(1024, -(-TRIAL_LOGITS // self.vocabulary)), LogitTransform()))
        yield Case("scaled logits", self._case(device, 7, LogitTransform(0.3)))
        yield Case("capped logits", self._case(device, 7, LogitTransform(0.1, softcap=10.0)))

    def _case(
        self, device: torch.device, tokens: int, transform: LogitTransform
    ) -> Callable[[Any, torch.dtype], list[Tensor]]:
        draw = random_values(device, self.dtype)
        raw_logits = draw(tokens, self.vocabulary, scale=4)
        bias = draw(self.vocabulary)
        labels = draw(tokens, self.vocabulary).argmax(dim=1, keepdim=True)
        weights = draw(tokens, 1).float().clamp(min=0)

        def run(kind: type[Softmax], dtype: torch.dtype) -> list[Tensor]:
            softmax = kind(raw_logits.to(dtype, copy=True), bias.to(dtype) if self.biased else None, transform)
            right = softmax.label_logits(labels)
            top, mass = softmax.statistics()
            errors = softmax.errors(top, mass, weights, labels, weights)
            return [right, top, mass, errors.to(dtype)]

        return run


def _on_triton() -> type[Softmax]:
    from sennit.kernels.cross_entropy.triton_kernels import TritonSoftmax

    return TritonSoftmax
