"""The bytes that a rank sends in a step, and an estimate of the step's time.

Only the experts' all-to-all is taken to overlap with computing.
"""

from functools import lru_cache
from typing import NamedTuple

from sennit.core.layout import Layout
from sennit.plan.anatomy import ModelPiece
from sennit.plan.compute import pass_seconds, recomputed_seconds, update_seconds
from sennit.plan.memory import PlannedStep

LEAST_EXPOSED = 0.25
"""The share of the all-to-all that the experts' GEMMs never hide, since a first half must arrive before any runs."""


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


def _forwards_ahead(step: PlannedStep) -> int:
    """Forward passes with no backward: for a global balance term's counts, and for a reference model."""
    for_counts = step.passes - (step.options.pp == 1) if step.options.balance == "global" else 0
    return for_counts + step.passes * step.task.reference_passes


def _piece_cost(step: PlannedStep, piece: ModelPiece) -> Cost:
    holding = step.holding(piece)
    speeds = step.task.speeds
    seconds = pass_seconds(step, piece)
    offloaded = 2 * holding.fetched + holding.updated_on_host * step.anatomy.dtype.itemsize
    offloaded += 2 * step.hidden_bytes * (piece.is_block and "activations" in step.options.offload)
    computing = max(seconds.forward + recomputed_seconds(step, piece) + seconds.backward, speeds.least_block_seconds)
    in_passes = step.passes * (computing + offloaded / (speeds.host_link * 1e9))
    in_passes += _forwards_ahead(step) * seconds.forward
    sent = {axis: _sending(step, axis, *sizes) for axis, sizes in _traffic(step, piece).items() if any(sizes)}
    if all_to_all := sent.get("ep"):
        hiding = step.passes * 2 * seconds.experts
        sent["ep"] = all_to_all._replace(
            in_passes=max(all_to_all.in_passes - hiding, LEAST_EXPOSED * all_to_all.in_passes)
        )
    return Cost(*map(sum, zip((0, 0, in_passes, update_seconds(step, piece)), *sent.values(), strict=True)))


def _sending(step: PlannedStep, axis: str, in_each_pass: float, once: float) -> Cost:
    share = _share_between_hosts(step.layout, axis, step.task.ranks_per_host)
    speeds = step.task.speeds
    seconds_a_byte = max((1 - share) / speeds.link, share / speeds.network) / 1e9
    in_passes = step.passes * in_each_pass
    total = in_passes + once
    return Cost(total * (1 - share), total * share, in_passes * seconds_a_byte, once * seconds_a_byte)


def _traffic(step: PlannedStep, piece: ModelPiece) -> dict[str, tuple[float, float]]:
    """The bytes sent along each axis: in each pass, and once in a step."""
    layout = step.layout
    zero = step.zero
    holding = step.holding(piece)
    # Forward and backward each communicate, and so does the second forward of activation checkpointing.
    ahead = _forwards_ahead(step) / step.passes
    expert_runs = 2 + ahead + (step.options.recomputes and piece.is_block)
    runs = expert_runs - (step.options.recompute_keeps == "dense" and piece.is_block)
    # An all-reduce sends twice what an all-gather does. The embedding and the head each have one.
    summed = 2 * step.hidden_bytes * (runs * piece.split_modules if piece.is_block else 1)
    moved: dict[str, tuple[float, float]] = {"tp": (summed, 0)}
    # Queries, keys and values go one way and the output the other: about three hidden states. A mixer gathers one.
    moved["cp"] = runs * step.hidden_bytes * (layout.cp if piece.kept.mixed else 3 / layout.tp) * piece.is_block, 0
    if piece.experts is not None:
        row_bytes = piece.experts.hidden * step.anatomy.dtype.itemsize
        moved["tp"] = summed + expert_runs * step.tokens * row_bytes, 0
        moved["ep"] = 2 * expert_runs * step.expert_rows(piece.experts)[0] * row_bytes, 0
    for axis, gathered, gradients in (
        ("replica", holding.gathered_experts, holding.whole_expert_gradients),
        (
            "dp_cp",
            holding.gathered - holding.gathered_experts,
            holding.whole_gradients - holding.whole_expert_gradients,
        ),
    ):
        at_stage_3 = (2 + ahead) * gathered + gradients
        by_stage = (0, 2 * gradients), (0, gathered + gradients), (gradients, gathered), (at_stage_3, 0)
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
