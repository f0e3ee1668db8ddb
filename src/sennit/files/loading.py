"""Fills each rank's part of the weights, from files, from a seed, or from a model that is in memory."""

import zlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from sennit.core.randomness import seeded
from sennit.core.region import Region
from sennit.core.weights import Weight
from sennit.core.world import World
from sennit.errors import ModelError
from sennit.files.reading import CHUNK_ELEMENTS, WeightFiles
from sennit.model.building.origin import Origin, find_origins, loaded_from_adapter
from sennit.model.structure import joined

Draw = Callable[[torch.Tensor], object]


class Loader:
    """Made before anything is cut, while the model still shows where each value comes from."""

    def __init__(self, model: nn.Module, weights: list[Weight], fresh: Mapping[torch.Tensor, Draw]) -> None:
        """`fresh` are parameters without values that no file has."""
        self._fresh: dict[Weight, Draw] = {}
        self._values: dict[Weight, torch.Tensor] = {}
        self._origins: dict[Weight, tuple[Origin, str]] = {}
        opened = find_origins(model)
        for weight in weights:
            module, attribute = weight.slots[0]
            origin, path = opened.get(module, (None, ""))
            name = joined(path, attribute)
            # An opened model's buffers have initial values, which the files replace.
            is_in_files = origin and origin.in_files(name) and attribute not in loaded_from_adapter(module)
            if not weight.installed.is_meta and (weight.is_parameter or not is_in_files):
                self._values[weight] = weight.installed.detach()
            elif weight.installed in fresh:
                self._fresh[weight] = fresh[weight.installed]
            elif origin is not None and origin.shapes.get(name) == weight.shape:
                self._origins[weight] = origin, name
                if weight.dtype.is_floating_point:
                    weight.dtype = origin.source(name).dtype(name)
            else:
                raise ModelError(
                    f"{weight.name} is on the meta device, and no file or seed has values of its shape. "
                    "Open the model with sennit.open_model and leave its shapes alone, or pass a loaded model."
                )

    @torch.no_grad()
    def fill(self, world: World, built_here: Collection[Weight], seed: int) -> None:
        """A model in memory may have been initialised differently on each rank. As with DDP, rank 0's counts."""
        self._require_one_commit(world)
        while self._values:
            weight = next(iter(self._values))
            whole = self._values.pop(weight)
            group = weight.replicas if weight in built_here else world.everyone
            if group.size > 1:
                whole = whole.to(world.device, copy=group.index > 0).contiguous()
                group.broadcast(whole.view(-1).view(torch.uint8))
            if weight.held:
                weight.region.take(whole, weight.values)
        for weight in (weight for weight in self._fresh if weight.held):
            with seeded(zlib.crc32(f"{seed} {weight.name}".encode()), world.device):
                self._fresh[weight](whole := torch.empty(weight.shape))
            weight.region.take(whole, weight.values)
        with world.together():
            for weight, (origin, name) in self._origins.items():
                if weight.held and weight.master.numel():
                    read_into(weight, origin.source(name), name)

    def read(self, weight: Weight, region: Region, into: torch.Tensor) -> None:
        """A part of one weight, for a model that is not laid out."""
        if weight in self._values:
            region.take(self._values[weight], into)
        else:
            origin, name = self._origins[weight]
            origin.source(name).read(name, region, into)

    def frozen_from_files(self) -> dict[Weight, tuple[Origin, str]]:
        """With each one's name in its origin."""
        return {
            weight: (origin, name)
            for weight, (origin, name) in self._origins.items()
            if weight.is_parameter and not weight.trainable and origin.in_files(name) and origin.opened_from
        }

    def _require_one_commit(self, world: World) -> None:
        """Ranks that opened the model with no store between them have each asked the Hub, or their own cache."""
        first, *others = world.gather_objects({origin.commit for origin, _ in self._origins.values() if origin.commit})
        for rank, commits in enumerate(others, start=1):
            if first and commits and commits != first:
                raise ModelError(
                    f"Rank 0 opened the model at commit {', '.join(sorted(first))}, but rank {rank} at "
                    f"{', '.join(sorted(commits))}. Give open_model one of them as the revision."
                )


def read_into(weight: Weight, source: Any, name: str) -> None:
    """A weight that is stored in another form is never whole in fp32, unless its source has to draw it so."""
    region = weight.region
    values = weight.values
    if isinstance(values, torch.Tensor):
        source.read(name, region, values)
    elif weight.quant_format and isinstance(source, WeightFiles) and source.quant_format(name) == weight.quant_format:
        source.read_quantized(name, region, weight.quant_format.parts(weight.master.zero_()))
    elif not region.runs or not (isinstance(source, WeightFiles) and source.reads_rows(name)):
        source.read(name, region, whole := torch.empty(region.shape))
        Region.whole(region.shape).take(whole, values)
    else:
        length = max(1, CHUNK_ELEMENTS // max(1, region.shape[1:].numel()))
        for start in range(0, region.shape[0], length):
            part = region.keep(0, range(start, start + length))
            source.read(name, part, rows := torch.empty(part.shape))
            values[(slice(start, start + length),)] = rows
