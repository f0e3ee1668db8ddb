"""The seconds that one piece of a model computes for, in a pass and in the update.

A GEMM takes as long as its FLOPs or its bytes do, whichever is longer. The small kernels between the GEMMs are counted
by their bytes, with factors that come from `make gpu-count`.
"""

from typing import NamedTuple

from sennit.core.weights import Weight
from sennit.plan.anatomy import ModelPiece
from sennit.plan.memory import PlannedStep

DENSE_MOVES = 30
"""How many hidden states a block's norms, RoPE and residuals read and write in forward. Backward moves twice that."""
CHOICE_MOVES = 1.5
"""How often a token is moved for each expert that it chose, in forward and again in backward."""
DISPATCH_MOVES = 6
"""The same for each token that is sent to another rank."""
NEWTON_SCHULZ_STEPS = 5
ADAMW_BYTES = 32
MUON_BYTES = 76
"""What an update reads and writes for each parameter."""


class Seconds(NamedTuple):
    """Of one micro-batch."""

    dense: float = 0.0
    """Forward, without the next two."""
    attention: float = 0.0
    experts: float = 0.0
    backward: float = 0.0

    @property
    def forward(self) -> float:
        return self.dense + self.attention + self.experts


def pass_seconds(step: PlannedStep, piece: ModelPiece) -> Seconds:
    key = "seconds", step.layout, step.rows, step.task
    if key not in piece.found:
        piece.found[key] = _pass_seconds(step, piece) if piece.is_block or piece.has_loss else Seconds()
    return piece.found[key]


def recomputed_seconds(step: PlannedStep, piece: ModelPiece) -> float:
    """The part of forward that backward runs again."""
    seconds = pass_seconds(step, piece)
    if piece.has_loss:
        return seconds.dense if step.task.recomputes_logits else 0.0
    if not step.options.recomputes:
        return 0.0
    by_kept = {"input": seconds.forward, "attention": seconds.dense + seconds.experts, "dense": seconds.experts}
    return by_kept[step.options.recompute_keeps]


def update_seconds(step: PlannedStep, piece: ModelPiece) -> float:
    holding = step.holding(piece)
    speeds = step.task.speeds
    on_host = ADAMW_BYTES * holding.updated_on_host / (speeds.host_memory * 1e9)
    if step.optimizer != "muon" or not piece.is_block:
        return on_host + ADAMW_BYTES * holding.updated_on_device / (speeds.memory * 1e9)
    flops = 0.0
    for weight in _whole_weights(step, piece):
        if weight.trainable and len(weight.shape) > 1:
            short, long = sorted(weight.shape[-2:])
            sharing_ranks = weight.replicas.size if step.options.zero else 1
            flops += NEWTON_SCHULZ_STEPS * (4 + 2 * short / long) * short * weight.region.shape.numel() / sharing_ranks
    return on_host + flops / (speeds.tflops * 1e12) + MUON_BYTES * holding.updated_on_device / (speeds.memory * 1e9)


def _pass_seconds(step: PlannedStep, piece: ModelPiece) -> Seconds:
    flops_rate = step.task.speeds.tflops * 1e12
    bytes_rate = step.task.speeds.memory * 1e9
    itemsize = step.anatomy.dtype.itemsize
    dense = experts = backward = 0.0
    arrived, choices = step.expert_rows(piece.experts) if piece.experts else (0.0, 0.0)
    for weight in _whole_weights(step, piece):
        shape = weight.region.shape
        if len(shape) < 2:
            continue
        rows, matrix = (choices, shape[1:]) if weight.is_expert else (step.tokens, shape)
        stored = shape[0] * weight.quant_format.nbytes if weight.quant_format else shape.numel() * itemsize
        flops_seconds = 2 * rows * matrix.numel() / flops_rate
        rows_bytes = rows * sum(matrix) * itemsize
        gemm = max(flops_seconds, (stored + rows_bytes) / bytes_rate)
        # The weight's gradient is added into fp32. An expert's GEMM does that itself.
        if weight.is_expert:
            experts += gemm
            weight_gradient = max(flops_seconds, (8 * shape.numel() + rows_bytes) / bytes_rate)
        else:
            dense += gemm
            weight_gradient = gemm + 10 * shape.numel() / bytes_rate
        backward += gemm + weight_gradient * weight.trainable
    if piece.has_loss:
        logits = step.tokens * step.anatomy.vocab_size / step.layout.tp * itemsize / bytes_rate
        return Seconds(dense + logits, backward=backward + 2 * logits)

    between_gemms = DENSE_MOVES * step.hidden_bytes / bytes_rate
    routing = 0.0
    if piece.experts is not None:
        moves = CHOICE_MOVES * choices + DISPATCH_MOVES * arrived * (step.layout.ep > 1)
        routing = moves * piece.experts.hidden * itemsize / bytes_rate
    # Causal attention does half of the square. Its backward takes two and a half times its forward.
    attention = 2 * step.tokens * step.task.seq_len * step.attention_width(piece) / flops_rate
    backward += 2 * between_gemms + routing + 2.5 * attention
    return Seconds(dense + between_gemms, attention, experts + routing, backward)


def _whole_weights(step: PlannedStep, piece: ModelPiece) -> list[Weight]:
    """A rank's weights as a pass sees them, which is after ZeRO has gathered them."""
    key = "weights", step.layout
    if key not in piece.found:
        piece.found[key] = step.anatomy.parts(piece, step.layout, zero=0)
    return piece.found[key]
