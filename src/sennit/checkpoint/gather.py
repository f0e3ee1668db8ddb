"""Puts whole tensors together from the parts that the ranks own."""

from collections.abc import Mapping, Sequence

import torch
import torch.distributed as dist

from sennit.weights import Weight
from sennit.world import World


def gather_on_first(
    weights: Sequence[Weight], parts: Mapping[Weight, torch.Tensor], world: World
) -> list[torch.Tensor]:
    """The whole tensors in host memory on rank 0, and nothing on the others. `parts` has the held weights' values."""
    mine = {index: weight.region for index, weight in enumerate(weights) if weight.held and weight.owned}
    regions = world.gather_objects({index: region for index, region in mine.items() if region.shape.numel()})

    def own_part(weight: Weight) -> torch.Tensor:
        return parts[weight].detach().to("cpu", whole_dtype(weight)).contiguous()

    if world.rank > 0:
        for index in regions[world.rank]:
            dist.send(own_part(weights[index]), 0, group=world.control.handle)
        return []
    wholes = [torch.zeros(weight.shape, dtype=whole_dtype(weight)) for weight in weights]
    for rank, owned in enumerate(regions):
        for index, region in owned.items():
            if rank == 0:
                part = own_part(weights[index])
            else:
                part = wholes[index].new_empty(region.shape)
                dist.recv(part, rank, group=world.control.handle)
            region.put(part, wholes[index])
    return wholes


def gather_everywhere(
    weights: Sequence[Weight], parts: Mapping[Weight, torch.Tensor], world: World
) -> dict[str, torch.Tensor]:
    wholes = gather_on_first(weights, parts, world)
    if world.rank > 0:
        wholes = [torch.empty(weight.shape, dtype=whole_dtype(weight)) for weight in weights]
    return {weight.name: world.control.broadcast_(whole) for weight, whole in zip(weights, wholes, strict=True)}


def whole_dtype(weight: Weight) -> torch.dtype:
    return torch.float32 if weight.dtype.is_floating_point else weight.dtype
