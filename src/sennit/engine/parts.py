"""What `parallelize` hands to the engine."""

from dataclasses import dataclass

from torch import nn

from sennit.engine.balancing import Balancing
from sennit.engine.passes import Passes
from sennit.engine.rebalance import Rebalancer
from sennit.engine.runners import Runner
from sennit.hf.adapters import Adapter
from sennit.layout import Layout
from sennit.weights import Weight
from sennit.world import Group, World
from sennit.zero.storage import Storage
from sennit.zero.update import Updater


@dataclass
class Parts:
    layout: Layout
    world: World
    data: Group
    """The ranks that do the same work as this one, on other rows."""
    tensor: Group
    """The ranks that share this one's rows and layers."""
    skeleton: nn.Module
    """The unmodified model, without values."""
    weights: list[Weight]
    storage: Storage
    updater: Updater
    passes: Passes
    balancing: Balancing
    runner: Runner
    micro_batch: int | None
    rebalancer: Rebalancer
    adapter: Adapter | None
