"""What `parallelize` hands to the engine."""

from dataclasses import dataclass

from torch import nn

from sennit.engine.passes import Passes
from sennit.weights import Weight
from sennit.world import Group, World
from sennit.zero.storage import Storage
from sennit.zero.update import Updater


@dataclass
class Parts:
    world: World
    data: Group
    """The ranks that do the same work as this one, on other rows."""
    skeleton: nn.Module
    """The unmodified model, without values."""
    weights: list[Weight]
    storage: Storage
    updater: Updater
    passes: Passes
    micro_batch: int | None
