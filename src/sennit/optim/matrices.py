"""Applies a function of whole matrices to weights that ranks hold only parts of."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sennit.core.region import Region
from sennit.core.weights import Weight
from sennit.core.world import World


class Part(NamedTuple):
    rank: int
    region: Region
    owned: bool


class CutWeight(NamedTuple):
    name: str
    shape: torch.Size
    parts: list[Part]


class MatrixExchange:
    """Each cut weight is gathered on one rank, which does the work once and sends every holder its part back."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._regions: dict[str, Region] | None = None
        self.cut: dict[str, CutWeight] = {}
        """The weights of which some rank holds part of a matrix. Whole matrices out of a stack do not count."""

    def survey(self, weights: Sequence[Weight]) -> None:
        """A collective. Regions change only when experts move, so the ranks seldom have to exchange them."""
        regions = {weight.name: weight.region for weight in weights}
        if not self._world.control.all_reduce(torch.tensor([int(regions != self._regions)])).item():
            return
        found: dict[str, CutWeight] = {}
        mine = [(weight.name, weight.shape, weight.region, weight.owned) for weight in weights]
        for rank, held in enumerate(self._world.gather_objects(mine)):
            for name, shape, region, owned in held:
                found.setdefault(name, CutWeight(name, shape, [])).parts.append(Part(rank, region, owned))
        # Weights of a size go together, so that no rank waits long for another.
        by_size = sorted(found.values(), key=lambda each: each.shape.numel())
        self._regions = regions
        self.cut = {each.name: each for each in by_size if _is_cut(each)}

    def rounds(self) -> list[list[CutWeight]]:
        """In a round, rank i works on the weight at place i. So it never holds more than one whole."""
        weights = list(self.cut.values())
        size = self._world.size
        return [weights[start : start + size] for start in range(0, len(weights), size)]

    def map(
        self,
        weights: Sequence[CutWeight],
        mine: Mapping[str, Tensor],
        function: Callable[[Tensor], Tensor],
        dtype: torch.dtype,
    ) -> dict[str, Tensor]:
        """One round. From this rank's parts of some tensors, its parts of what `function` makes of the wholes."""
        rank = self._world.rank
        device = self._world.device
        held = {at: part for at, weight in enumerate(weights) for part in weight.parts if part.rank == rank}
        task = weights[rank] if rank < len(weights) else None
        holders = {part.rank: part for part in task.parts} if task else {}

        sending = {at: mine[weights[at].name] for at, part in held.items() if part.owned}
        arrived = self._exchange(sending, {at: part for at, part in holders.items() if part.owned}, dtype)
        results = {at: torch.empty(part.region.shape, dtype=dtype, device=device) for at, part in holders.items()}
        if task:
            whole = torch.empty(task.shape, dtype=dtype, device=device)
            for at, values in arrived.items():
                holders[at].region.put(values, whole)
            whole = function(whole)
            for at, part in holders.items():
                part.region.take(whole, results[at])
        return {weights[at].name: values for at, values in self._exchange(results, held, dtype).items()}

    def _exchange(self, sent: Mapping[int, Tensor], due: Mapping[int, Part], dtype: torch.dtype) -> dict[int, Tensor]:
        """Both are by the other rank."""
        ranks = range(self._world.size)
        device = self._world.device
        flat = [sent[at].flatten().to(device, dtype) for at in sorted(sent)]
        sizes = [due[at].region.shape.numel() if at in due else 0 for at in ranks]
        arrived = self._world.everyone.all_to_all(
            torch.cat([torch.empty(0, dtype=dtype, device=device), *flat]),
            [sent[at].numel() if at in sent else 0 for at in ranks],
            sizes,
        ).split(sizes)
        return {at: arrived[at].view(part.region.shape) for at, part in due.items()}


def _is_cut(weight: CutWeight) -> bool:
    whole = Region.whole(weight.shape).runs[-2:]
    return any(part.region.runs[-2:] != whole for part in weight.parts)
