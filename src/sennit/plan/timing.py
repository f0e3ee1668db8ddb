"""The bytes that a rank sends in a step, and an estimate of the step's time. Nothing is assumed to overlap."""

from collections import Counter
from functools import lru_cache
from typing import NamedTuple

from sennit.core.layout import Layout
from sennit.plan.anatomy import ModelPiece
from sennit.plan.memory import PlannedStep


class Cost(NamedTuple):
    inside: float
    """Bytes sent to ranks on the same host."""
    between: float
    in_passes: float
    """Seconds in forward and backward. A pipeline's bubble stretches these."""
    once: float


def bubble(step: PlannedStep) -> float:
    """The share of the passes' time in which a stage has nothing to do."""
    idle = (step.options.pp - 1) * step.options.pp / step.options.stages
    return idle / (idle + step.passes)


def costs(step: PlannedStep) -> list[Cost]:
    """One for each kind of stage."""
    stages = step.anatomy.kinds_of_ranks(step.options).values()
    of_piece = {piece: _piece_cost(step, piece) for piece in {piece for counts in stages for piece in counts}}
    passed_on = step.hidden_bytes * min(2, step.options.pp - 1) * step.options.stages // step.options.pp
    pipeline = _sending(step, "pp", passed_on, 0)
    parts = ([[count * value for value in of_piece[piece]] for piece, count in counts.items()] for counts in stages)
    return [Cost(*map(sum, zip(pipeline, *pieces, strict=True))) for pieces in parts]


def _piece_cost(step: PlannedStep, piece: ModelPiece) -> Cost:
    holding, speeds = step.holding(piece), step.task.speeds
    # AdamW reads and writes about four times the bytes of its moments.
    update = 4 * holding.moments / (speeds.memory * 1e9) + 32 * holding.updated_on_host / (speeds.host_memory * 1e9)
    offloaded = 2 * holding.fetched + holding.updated_on_host * step.anatomy.dtype.itemsize
    offloaded += 2 * step.hidden_bytes * (piece.is_block and "activations" in step.options.offload)
    in_pass = _compute_seconds(step, piece) + offloaded / (speeds.host_link * 1e9)
    sent = (_sending(step, axis, *sizes) for axis, sizes in _traffic(step, piece).items() if any(sizes))
    return Cost(*map(sum, zip((0, 0, step.passes * in_pass, update), *sent, strict=True)))


def _sending(step: PlannedStep, axis: str, in_each_pass: float, once: float) -> Cost:
    share, speeds = _share_between_hosts(step.layout, axis, step.task.ranks_per_host), step.task.speeds
    seconds_a_byte, in_passes = max((1 - share) / speeds.link, share / speeds.network) / 1e9, step.passes * in_each_pass
    total = in_passes + once
    return Cost(total * (1 - share), total * share, in_passes * seconds_a_byte, once * seconds_a_byte)


def _compute_seconds(step: PlannedStep, piece: ModelPiece) -> float:
    anatomy, speeds, layout = step.anatomy, step.task.speeds, step.layout
    key, forwards = ("products", layout.tp, layout.ep), 2 if step.options.recomputes and piece.is_block else 1
    if key not in piece.found:
        sizes = piece.found[key] = Counter[tuple[bool, bool]]()
        for weight in anatomy.parts(piece, layout, zero=0) if piece.is_block or piece.has_loss else ():
            sizes[weight.is_expert, weight.trainable] += weight.region.shape.numel()
    each_expert = 0.0
    if piece.experts is not None:
        each_expert = step.expert_rows(piece.experts)[1] / -(-piece.experts.number // layout.ep)
    # Causal attention, as wide as the hidden state.
    operations = 2 * (forwards + 2) * step.tokens * step.task.seq_len * anatomy.hidden / layout.tp * piece.is_block
    moved = 0.0
    for (is_expert, trains), size in piece.found[key].items():
        operations += 2 * (forwards + 1 + trains) * size * (each_expert if is_expert else step.tokens)
        moved += size * ((forwards + 1) * anatomy.dtype.itemsize + 8 * trains)
    return max(operations / (speeds.tflops * 1e12) + moved / (speeds.memory * 1e9), speeds.least_block_seconds)


def _traffic(step: PlannedStep, piece: ModelPiece) -> dict[str, tuple[float, float]]:
    """The bytes sent along each axis: in each pass, and once in a step."""
    layout, zero, holding = step.layout, step.zero, step.holding(piece)
    # Forward and backward each communicate, and so does the second forward of activation checkpointing.
    runs = 3 if step.options.recomputes and piece.is_block else 2
    # An all-reduce sends twice what an all-gather does. The embedding and the head each have one.
    summed = 2 * step.hidden_bytes * (runs * piece.split_modules if piece.is_block else 1)
    moved: dict[str, tuple[float, float]] = {"tp": (summed, 0)}
    # Queries, keys and values go one way and the output the other: about three hidden states. A mixer gathers one.
    moved["cp"] = runs * step.hidden_bytes * (layout.cp if piece.kept.mixed else 3 / layout.tp) * piece.is_block, 0
    if piece.experts is not None:
        row_bytes = piece.experts.hidden * step.anatomy.dtype.itemsize
        moved["tp"] = summed + runs * step.tokens * row_bytes, 0
        moved["ep"] = 2 * runs * step.expert_rows(piece.experts)[0] * row_bytes, 0
    for axis, gathered, gradients in (
        ("replica", holding.gathered_experts, holding.whole_expert_gradients),
        (
            "dp_cp",
            holding.gathered - holding.gathered_experts,
            holding.whole_gradients - holding.whole_expert_gradients,
        ),
    ):
        by_stage = (0, 2 * gradients), (0, gathered + gradients), (gradients, gathered), (2 * gathered + gradients, 0)
        moved[axis] = by_stage[zero]
    # A rank's own share stays where it is.
    leaving = {axis: 1 - 1 / layout.size(axis) for axis in moved}
    return {axis: (each * leaving[axis], once * leaving[axis]) for axis, (each, once) in moved.items()}


@lru_cache(4096)
def _share_between_hosts(layout: Layout, axis: str, ranks_per_host: int) -> float:
    """An all-to-all goes straight to each rank. Other collectives go round a ring, which leaves each host once."""
    group = layout.groups(axis)[-1]
    hosts = [rank // ranks_per_host for rank in group]
    if len(set(hosts)) == 1:
        return 0.0
    if axis in ("ep", "cp"):
        return 1 - (hosts.count(hosts[0]) - 1) / (len(group) - 1)
    return len(set(hosts)) / len(group)
