"""Which rows of each weight a rank stores, and in which type."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sennit.core.groups import Groups
from sennit.core.layout import even_share
from sennit.core.weights import Weight
from sennit.core.world import Group


@dataclass(frozen=True)
class ZeroPlan:
    stage: int
    looked_up: tuple[str, ...] = ()
    """Embeddings, by path, that stay sharded and exchange only the rows that a pass needs."""
    early_heads: tuple[str, ...] = ()
    """Heads, by path, that are FSDP units of their own, so that their gradients are reduced early in backward."""

    def shard(self, weights: Sequence[Weight], groups: Groups) -> None:
        """Comes last: it shards what PP, EP and TP have left on a rank, over the ranks that hold the same."""
        for weight in (weight for weight in weights if weight.held):
            replicas = weight.replicas
            if not self._needs_fsdp(weight):
                weight.replicate_over(replicas, summed=True)
                continue
            if weight.name.removesuffix(".weight") in self.looked_up:
                weight.narrow(0, even_share(weight.shape[0], replicas.size, replicas.index))
                weight.replicas = Group()
                continue
            weight.gathered_shape = weight.region.shape
            if self.stage == 0:
                weight.replicate_over(replicas)
            else:
                # As FSDP cuts: full runs of rows first, so that the last ranks may get few or none.
                rows = -(-weight.region.shape[0] // replicas.size)
                weight.narrow(0, range(replicas.index * rows, (replicas.index + 1) * rows))

    def _needs_fsdp(self, weight: Weight) -> bool:
        # FSDP copies even on one rank, refuses scalars, and below stage 3 saves nothing on a frozen weight.
        has_rows = bool(weight.shape) and weight.region.shape.numel() > 0
        saves_memory = (weight.trainable or self.stage == 3) and not weight.keep_in_fp32
        # Only the root can gather a tied weight, and it gathers over the dense weights' ranks.
        has_unit = not weight.is_expert or len(weight.names) == 1
        return weight.is_parameter and weight.replicas.size > 1 and has_rows and saves_memory and has_unit


def master_dtype(weight: Weight, dtype: torch.dtype) -> torch.dtype:
    """Master weights are fp32. A frozen weight that came in `dtype`, the type of a pass, gains nothing from that."""
    if not weight.dtype.is_floating_point:
        return weight.dtype
    is_exact = weight.is_parameter and not weight.trainable and weight.dtype == dtype
    return dtype if is_exact and not weight.keep_in_fp32 else torch.float32
