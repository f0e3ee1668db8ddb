"""Estimates, before any weight exists, whether the layout fits, and whether stock transformers does."""

from typing import Any

import torch

from sennit.bench.settings import BenchSettings
from sennit.core.world import World
from sennit.errors import LayoutError, ModelError
from sennit.options import Options
from sennit.plan.anatomy import Anatomy, ModelPiece
from sennit.plan.search import estimate
from sennit.plan.workload import USABLE, show_bytes
from sennit.train.fitting import workload_here


def check_fit(
    model: Any, stored: torch.dtype, settings: BenchSettings, options: Options, world: World
) -> tuple[int | None, str]:
    """Refuses a layout that will not fit. Returns the micro-batch for stock transformers, or None, and a note on it."""
    task = workload_here(world, options, settings.memory, settings.batch, settings.seq_len)
    try:
        anatomy = Anatomy(model, task, options, stored)
    except ModelError as error:
        return None, f"Stock transformers did not run, for there is no telling whether it fits: {error}"
    needed: float = sum(estimate(anatomy, task, options).memory)
    if needed > task.memory:
        raise LayoutError(
            f"This layout will not fit: a rank needs about {show_bytes(needed)}, and has {show_bytes(task.memory)}. "
            "Use --layers or a smaller --micro-batch, or see sennit plan. A larger --memory runs it anyway."
        )
    if task.batch < task.ranks:
        return None, f"Stock transformers did not run: DDP needs a row for each rank. Use --batch {task.ranks}."
    share = -(-task.batch // task.ranks)
    rows = min(share, options.micro_batch or share)
    while (needed := _stock_bytes(model, anatomy, task.seq_len, rows, options.recomputes) / USABLE) > task.memory:
        if rows == 1:
            return None, (
                f"Stock transformers does not fit: with one row in a pass, a rank needs about {show_bytes(needed)}, "
                f"and has {show_bytes(task.memory)}. To compare the two, use fewer --layers."
            )
        rows = -(-rows // 2)
    where = f"under DDP on the same {task.ranks} ranks" if task.ranks > 1 else "in one process"
    note = f"Stock transformers ran {where}, with a micro-batch of {rows}{', uncompiled' * options.compile}."
    if options.precision != "fp32":
        note += f" Its weights and AdamW's state are {options.precision}, which is less work than Sennit's fp32 ones."
    return rows, note


def _stock_bytes(model: Any, anatomy: Anatomy, length: int, rows: int, recompute: bool) -> float:
    """It errs on the high side: all gradients and all activations are taken to exist at once."""
    size = anatomy.dtype.itemsize
    tokens = rows * length
    # What trains has a gradient, a place in DDP's buckets, and two moments.
    state = sum(each.numel() * size * (5 if each.requires_grad else 1) for each in model.parameters())

    def kept_by(block: ModelPiece) -> float:
        kept = rows * (block.kept.whole + block.kept.split + block.kept.mixed)
        if experts := block.experts:
            # A copy of the token for each choice, and what each matmul and the activation give for it.
            kept += tokens * experts.choices * (3 * experts.hidden + 2 * experts.first) * size
        # peft adds an adapter to its whole stack of experts, and keeps the sum for backward.
        return kept + sum(w.shape.numel() * size for w in block.weights if len(w.shape) == 3 and not w.trainable)

    blocks = [kept_by(block) for block in anatomy.blocks]
    kept = len(blocks) * tokens * anatomy.hidden * size if recompute else sum(blocks)
    # The logits are whole, and so are their fp32 copy, their log-softmax and its gradient.
    logits = tokens * anatomy.vocab_size * (size + 3 * 4)
    return state + kept + 2 * max(blocks, default=0) + logits
