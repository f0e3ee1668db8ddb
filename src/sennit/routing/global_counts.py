"""The experts' counts over a whole batch, which `balance="global"` needs before the first backward.

So the micro-batches first run ahead, without gradients, only to be counted. Outside a pipeline all ranks finish their
first real forward together, so that one need not run ahead: it counts for itself, and then the ranks add up.
"""

from sennit.core.world import World
from sennit.routing.recorder import RouterCounts, Routing


class GlobalCounts:
    def __init__(self, world: World, is_duplicate: bool) -> None:
        """`is_duplicate` is for a TP rank other than the first, which has seen the same tokens."""
        self._world = world
        self._is_duplicate = is_duplicate
        self._mine: RouterCounts = {}
        self.totals: RouterCounts | None = None
        self.is_running_ahead = True

    def after_forward(self, routing: Routing, is_filler: bool) -> None:
        if self.totals is None:
            if not is_filler:
                routing.add_router_counts(self._mine)
            if not self.is_running_ahead:
                self.add_up()
        routing.batch_counts = self.totals

    def add_up(self) -> None:
        """A collective."""
        mine = {} if self._is_duplicate else {key: counts.cpu() for key, counts in self._mine.items()}
        totals: RouterCounts = {}
        for theirs in self._world.gather_objects(mine):
            for key, counts in theirs.items():
                totals[key] = totals.get(key, 0) + counts
        self.totals = {key: counts.to(self._world.device, non_blocking=True) for key, counts in totals.items()}
