"""Has a model's heads give lazy logits, so that a loss can run fused with them. That saves memory in every layout."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from torch import Tensor

from sennit.kernels.cross_entropy.operation import CrossEntropy
from sennit.losses.lazy_logits import lazy_logits
from sennit.model.patches import Forward, Patch, around_forward
from sennit.parallel.apply import Parallel
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.tensor.vocabulary import VocabParallel


class FusedHead:
    def __init__(self, blueprint: Blueprint, parallel: Parallel) -> None:
        self._is_lazy = False
        self._most_labels: int | None = None
        # ZeRO frees a block's weights when the block returns, which is before the loss would need them.
        in_blocks = {module for block in blueprint.blocks for module in block.modules()}
        for head, split in parallel.tensor.heads.items():
            if head in in_blocks:
                continue
            columns = -(-split.total // split.group.size)
            operation = CrossEntropy(blueprint.dtype, columns, getattr(head, "bias", None) is not None)
            split = replace(split, kernel=parallel.kernels.kernel_for(operation))
            around_forward(head, Patch.LAZY_LOGITS, self._run, head, split)

    @contextmanager
    def lazy(self, most_labels: int | None) -> Iterator[None]:
        """Within it the heads give lazy logits, which must be used before the pass ends.

        `most_labels` bounds the tokens that the loss counts, so that it can leave out the others with no host
        synchronization.
        """
        self._is_lazy = True
        self._most_labels = most_labels
        try:
            yield
        finally:
            self._is_lazy = False

    def _run(self, head: Any, split: VocabParallel, forward: Forward, /, input: Tensor) -> Tensor:
        if self._is_lazy:
            return lazy_logits(input, head.weight, head.bias, split, self._most_labels)
        return forward(input)
