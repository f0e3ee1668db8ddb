"""Which rows of each weight a rank stores, and in which type."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from sennit.core.groups import Groups
from sennit.core.layout import even_share
from sennit.core.weights import QUANTIZED_BYTES, Residence, Weight
from sennit.core.world import Group


@dataclass(frozen=True)
class ZeroPlan:
    stage: int
    dtype: torch.dtype = torch.float32
    """The type of a pass."""
    looked_up: tuple[str, ...] = ()
    """Embeddings, by path, that stay sharded and exchange only the rows that a pass needs."""
    early_heads: tuple[str, ...] = ()
    """Heads, by path, that are FSDP units of their own, so that their gradients are reduced early in backward."""
    offload: tuple[str, ...] = ()
    in_blocks: frozenset[str] = frozenset()
    """The weights, by name, that only one block uses."""

    @property
    def reduces_every_backward(self) -> bool:
        """Otherwise whole gradients add up on the device, which is what an offload is there to prevent."""
        return self.stage >= 2 or "optimizer" in self.offload or "weights" in self.offload

    @property
    def frees_after_use(self) -> bool:
        """Whether a unit is gathered anew for each forward and each backward."""
        return self.stage == 3 or "weights" in self.offload

    def shard(self, weights: Sequence[Weight], groups: Groups) -> None:
        """Comes last: it shards what PP, EP and TP have left on a rank, over the ranks that hold the same."""
        for weight in weights:
            if weight.held:
                self._shard(weight)

    def _shard(self, weight: Weight) -> None:
        replicas = weight.replicas
        weight.residence = self._residence(weight)
        if not self._needs_fsdp(weight):
            weight.replicate_over(replicas, summed=True)
        elif weight.name.removesuffix(".weight") in self.looked_up:
            weight.narrow(0, even_share(weight.shape[0], replicas.size, replicas.index))
            weight.replicas = Group()
        else:
            weight.gathered_shape = weight.region.shape
            # FSDP gathers a unit's weights itself, and keeps all their shards in one place.
            weight.residence = Residence.MASTER_ON_HOST if "optimizer" in self.offload else Residence.DEVICE
            if self.stage == 0:
                weight.replicate_over(replicas)
            else:
                # As FSDP cuts: full runs of rows first, so that the last ranks may get few or none.
                rows = -(-weight.region.shape[0] // replicas.size)
                weight.narrow(0, range(replicas.index * rows, (replicas.index + 1) * rows))

    def _residence(self, weight: Weight) -> Residence:
        """Of a weight that FSDP does not manage."""
        if not weight.is_parameter or weight.keep_in_fp32:
            return Residence.DEVICE
        may_page = "weights" in self.offload and weight.name in self.in_blocks
        if not weight.trainable:
            return Residence.PAGED_FROM_HOST if may_page else Residence.DEVICE
        if "optimizer" in self.offload:
            return Residence.PAGED_FROM_HOST if may_page else Residence.MASTER_ON_HOST
        # Paging saves nothing where the master weight is on the device, and is its own working copy.
        is_own_copy = is_split(weight, self.dtype) or master_dtype(weight, self.dtype) == self.dtype
        return Residence.PAGED if may_page and not is_own_copy else Residence.DEVICE

    def _needs_fsdp(self, weight: Weight) -> bool:
        # FSDP copies even on one rank, refuses scalars, and below stage 3 saves nothing on a frozen weight.
        has_rows = bool(weight.shape) and weight.region.shape.numel() > 0
        shards_frozen = self.stage == 3 and not weight.is_paged
        saves_memory = (weight.trainable or shards_frozen) and not weight.keep_in_fp32
        # Only the root can gather a tied weight, and it gathers over the dense weights' ranks.
        has_unit = not weight.is_expert or len(weight.names) == 1
        return weight.is_parameter and weight.replicas.size > 1 and has_rows and saves_memory and has_unit


def master_dtype(weight: Weight, dtype: torch.dtype) -> torch.dtype:
    """Master weights are fp32. A frozen weight that came in `dtype`, the type of a pass, gains nothing from that."""
    if weight.quant_format:
        return QUANTIZED_BYTES
    if not weight.dtype.is_floating_point:
        return weight.dtype
    is_exact = weight.is_parameter and not weight.trainable and weight.dtype == dtype
    return dtype if is_exact and not weight.keep_in_fp32 else torch.float32


def stored_shape(weight: Weight, shape: torch.Size) -> torch.Size:
    """Of the tensor that holds a part of this `shape`."""
    return (
        torch.Size([shape[0], weight.quant_format.nbytes // QUANTIZED_BYTES.itemsize]) if weight.quant_format else shape
    )


def is_split(weight: Weight, dtype: torch.dtype) -> bool:
    """Whether the working copy is the upper half of the master weight."""
    is_local = weight.gathered_shape is None and not weight.is_on_host
    return weight.may_split and is_local and weight.type_in_pass(dtype, torch.float32) == torch.bfloat16


def host_bytes(weight: Weight, dtype: torch.dtype) -> int:
    """What offload keeps of it on the host, with AdamW's moments or `LeanAdamW`'s."""
    size = stored_shape(weight, weight.region.shape).numel()
    master = master_dtype(weight, dtype)
    copy = dtype.itemsize * (weight.is_paged and master != weight.type_in_pass(dtype, master))
    state = weight.trainable * (8 if weight.may_split else 12)
    return size * (master.itemsize + copy + state) * (weight.is_on_host and weight.held)
