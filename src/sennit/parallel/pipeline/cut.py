"""Which blocks each stage runs, and from that, what it holds and what it sends."""

from collections.abc import Sequence

from sennit.core.layout import cut_layers
from sennit.errors import ModelError
from sennit.options import one_of
from sennit.probe.dataflow import END, Dependency, Flow, Output


class Cut:
    def __init__(self, flow: Flow, stages: int, sizes: Sequence[int] | None) -> None:
        """Without `sizes`, the most even cut that the model allows."""
        self.blocks = list(flow.outputs)
        self.stages = cut_layers(len(self.blocks), stages, sizes)
        """Each stage's blocks, as places in `blocks`."""
        if sizes is None:
            self.stages = _nearest_allowed(self.stages, self._allowed_starts(flow))
        self.stage_of = {self.blocks[place]: stage for stage, places in enumerate(self.stages) for place in places}
        self.stage_of[END] = stages - 1
        self.check(flow)

    def check(self, flow: Flow) -> None:
        if list(flow.outputs) != self.blocks:
            raise ModelError(
                "With this batch the model runs other blocks, or in another order, than when it was cut into stages. "
                "Pass a batch like it as example=, or use pp=1."
            )
        for maker, user in flow.hidden_links():
            if self.stage_of[maker] != self.stage_of[user]:
                starts = self._allowed_starts(flow)
                cuts = f"start stages only at layer {one_of(starts)}, " if starts else ""
                raise ModelError(
                    f"{maker} hands a tensor to {user} without returning it, so no stage would send it. "
                    f"Return it in a tuple or dict, {cuts}or use pp=1."
                )

    def parameter_users(self, flow: Flow) -> dict[str, set[int]]:
        """The stages that need each parameter."""
        users: dict[str, set[int]] = {}
        for stage, source in self._uses(flow):
            if isinstance(source, str):
                users.setdefault(source, set()).add(stage)
        return users

    def messages(self, flow: Flow) -> list[list[Output]]:
        """What each stage sends to the next: all that a later stage needs."""
        needs = [(stage, source) for stage, source in self._uses(flow) if isinstance(source, Output)]
        return [
            sorted({output for stage, output in needs if self.stage_of[output.block] <= sender < stage})
            for sender in range(len(self.stages))
        ]

    def _uses(self, flow: Flow) -> list[tuple[int, Dependency]]:
        return [(self.stage_of[user], source) for user, sources in flow.uses.items() for source in sources]

    def _allowed_starts(self, flow: Flow) -> list[int]:
        places = {block: place for place, block in enumerate(self.blocks)} | {END: len(self.blocks) - 1}
        links = [(places[maker], places[user]) for maker, user in flow.hidden_links()]
        return [start for start in range(1, len(self.blocks)) if not any(a < start <= b for a, b in links)]


def _nearest_allowed(even: list[range], allowed: list[int]) -> list[range]:
    if len(allowed) < len(even) - 1:
        return even
    starts = [0]
    left = list(allowed)
    for stage in even[1:]:
        starts.append(min(left, key=lambda start: abs(start - stage.start)))
        left.remove(starts[-1])
    starts.sort()
    return [range(start, stop) for start, stop in zip(starts, [*starts[1:], even[-1].stop], strict=True)]
