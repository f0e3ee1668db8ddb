"""The bytes that a rank sends in a step, and an estimate of the step's time. Nothing is assumed to overlap."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from sennit.layout import Layout
from sennit.plan.anatomy import Piece
from sennit.plan.memory import Step


class Cost(NamedTuple):
    inside: float
    """Bytes sent to ranks on the same host."""
    between: float
    in_passes: float
    """Seconds in forward and backward. A pipeline's bubble stretches these."""
    once: float


def bubble(step: Step) -> float:
    """The share of the passes' time in which a stage has nothing to do."""
    idle = (step.options.pp - 1) * step.options.pp / step.options.stages
    return idle / (idle + step.passes)


def cost(step: Step, pieces: list[Piece]) -> Cost:
    speeds, totals = step.task.speeds, [0.0] * 4
    sent, once, seconds = Counter[str](), Counter[str](), 0.0
    for piece, count in Counter(pieces).items():
        seconds += count * _compute_seconds(step, piece)
        for total, own in zip((sent, once), _traffic(step, piece), strict=True):
            total.update({axis: count * size for axis, size in own.items()})
        # AdamW reads and writes about four times the bytes of its moments.
        totals[3] += count * 4 * step.holding(piece).moments / (speeds.memory * 1e9)
    sent["pp"] = step.hidden_bytes * min(2, step.options.pp - 1) * step.options.stages // step.options.pp
    totals[2] = step.passes * seconds
    for place, times, by_axis in ((2, step.passes, sent), (3, 1, once)):
        for axis, size in by_axis.items():
            between = times * size * _share_between_hosts(step.layout, axis, step.task.ranks_per_host)
            inside = times * size - between
            totals[0], totals[1] = totals[0] + inside, totals[1] + between
            totals[place] += max(inside / speeds.link, between / speeds.network) / 1e9
    return Cost(*totals)


def _compute_seconds(step: Step, piece: Piece) -> float:
    anatomy, speeds, layout = step.anatomy, step.task.speeds, step.layout
    key, forwards = ("products", layout.tp, layout.ep), 2 if step.options.recompute and piece.is_block else 1
    if key not in piece.found:
        sizes = piece.found[key] = Counter[tuple[bool, bool]]()
        for weight in piece.weights if piece.is_block or piece is anatomy.end else ():
            sizes[weight in anatomy.in_experts, weight.trainable] += anatomy.part(weight, layout).region.shape.numel()
    each_expert = 0.0
    if piece.experts is not None:
        each_expert = step.expert_rows(piece.experts)[1] / -(-piece.experts.count // layout.ep)
    # Causal attention, as wide as the hidden state.
    operations = 2 * (forwards + 2) * step.tokens * step.task.seq_len * anatomy.hidden / layout.tp * piece.is_block
    moved = 0.0
    for (is_expert, trains), size in piece.found[key].items():
        operations += 2 * (forwards + 1 + trains) * size * (each_expert if is_expert else step.tokens)
        moved += size * ((forwards + 1) * anatomy.dtype.itemsize + 8 * trains)
    return max(operations / (speeds.tflops * 1e12) + moved / (speeds.memory * 1e9), speeds.least_block_seconds)


def _traffic(step: Step, piece: Piece) -> tuple[Counter[str], Counter[str]]:
    """The bytes sent along each axis: in each pass, and once in a step."""
    layout, zero, holding = step.layout, step.options.zero, step.holding(piece)
    each, once = Counter[str](), Counter[str]()
    trips = 3 if step.options.recompute and piece.is_block else 2

    def leaving(axis: str, size: float) -> int:
        return round(size * (1 - 1 / layout.size(axis)))

    for axis, gathered, gradients in (
        ("replica", holding.gathered_experts, holding.whole_expert_gradients),
        ("dp", holding.gathered - holding.gathered_experts, holding.whole_gradients - holding.whole_expert_gradients),
    ):
        (each if zero == 3 else once)[axis] += leaving(axis, gathered * (0, 1, 1, 2)[zero])
        (each if zero >= 2 else once)[axis] += leaving(axis, gradients * (1 if zero else 2))
    # A sum sends twice what a gather does. The embedding and the head each have one.
    each["tp"] = leaving("tp", 2 * step.hidden_bytes * (trips * piece.split_modules if piece.is_block else 1))
    if piece.experts is not None:
        row_bytes = piece.experts.hidden * step.anatomy.dtype.itemsize
        each["tp"] += leaving("tp", trips * step.tokens * row_bytes)
        each["ep"] = leaving("ep", 2 * trips * step.expert_rows(piece.experts)[0] * row_bytes)
    return each, once


@lru_cache(4096)
def _share_between_hosts(layout: Layout, axis: str, ranks_per_host: int) -> float:
    """Tokens go straight to each rank. Sums and gathers go round a ring, which leaves each host once."""
    group = layout.groups(axis)[-1]
    hosts = [rank // ranks_per_host for rank in group]
    if len(set(hosts)) == 1:
        return 0.0
    if axis == "ep":
        return 1 - (hosts.count(hosts[0]) - 1) / (len(group) - 1)
    return len(set(hosts)) / len(group)
