"""One rank's groups along the axes of a layout."""

from dataclasses import replace

from sennit.core.layout import Layout
from sennit.core.world import Group, World


class Groups:
    """With a `world`, asking for a group the first time is a collective. Without, groups have sizes but cannot talk."""

    def __init__(self, layout: Layout, rank: int, world: World | None = None) -> None:
        self.layout = layout
        self.rank = rank
        self._world = world
        self._made: dict[object, Group] = {}

    def along(self, axis: str, ep: int | None = None) -> Group:
        """`ep` is for a layer whose experts have another degree than the layout's."""
        axis = "dp" if axis == "dp_cp" and self.layout.cp == 1 else axis
        if (key := (axis, ep or self.layout.ep)) not in self._made:
            self._made[key] = self._mine(replace(self.layout, ep=key[1]).groups(axis))
        return self._made[key]

    def among_stages(self, stages: tuple[int, ...]) -> Group:
        """Those ranks of this one's pipeline that are at these places in it."""
        if stages not in self._made:
            lines = self.layout.groups("pp")
            self._made[stages] = self._mine([[line[at] for at in stages] for line in lines]) if stages[1:] else Group()
        return self._made[stages]

    def _mine(self, partition: list[list[int]]) -> Group:
        if self._world is not None:
            return self._world.split(partition)
        return next((Group(len(ranks), ranks.index(self.rank)) for ranks in partition if self.rank in ranks), Group())
