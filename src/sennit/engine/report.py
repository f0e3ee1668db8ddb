"""What a step tells its caller."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from sennit.parallel.expert.placement import Counts, add_counts


@dataclass(frozen=True)
class Report:
    """The same Python numbers on every rank."""

    loss: float = 0.0
    """The task loss alone, for each label token."""
    aux_loss: float = 0.0
    """The balance term, before `balance_weight`."""
    tokens: int = 0
    """What the loss was divided by: the label tokens, or the result of `count_fn`."""
    grad_norm: float | None = None
    """The global norm before clipping. None until `update`."""
    skipped: bool = False
    """Whether the update was left out, because a gradient was not finite."""
    z_loss: float = 0.0
    """The routers' z-loss, before `z_weight`. It is computed only if that is set."""
    dropped: float = 0.0
    """The share of the tokens' choices that a capacity turned away."""
    tokens_per_expert: Counts = field(default=(), repr=False)
    """For each MoE layer, how many tokens chose each expert, dropped or not. Padding is not counted."""
    tokens_per_rank: Counts = field(default=(), repr=False)
    """The same counts, summed over the experts that each of the `ep` ranks held at the time."""
    sums: Mapping[str, float] = field(default_factory=dict, hash=False)
    """What `token_loss_fn` has reported, added up over the batch."""
    shared_tokens: int = 0
    """The tokens that were not computed, because another row of their pass starts with the same."""


def merge(earlier: Report | None, later: Report) -> Report:
    """The report of two batches whose gradients go into one update."""
    if earlier is None:
        return later
    tokens = earlier.tokens + later.tokens
    share = later.tokens / tokens if tokens else 0.5
    choices = [sum(map(sum, report.tokens_per_expert)) for report in (earlier, later)]
    return replace(
        later,
        loss=earlier.loss * (1 - share) + later.loss * share,
        aux_loss=earlier.aux_loss * (1 - share) + later.aux_loss * share,
        z_loss=earlier.z_loss * (1 - share) + later.z_loss * share,
        dropped=(earlier.dropped * choices[0] + later.dropped * choices[1]) / max(1, sum(choices)),
        tokens=tokens,
        shared_tokens=earlier.shared_tokens + later.shared_tokens,
        tokens_per_expert=add_counts(earlier.tokens_per_expert, later.tokens_per_expert),
        tokens_per_rank=add_counts(earlier.tokens_per_rank, later.tokens_per_rank),
        sums=add_sums([earlier.sums, later.sums]),
    )


def add_sums(parts: Iterable[Mapping[Any, Any]]) -> dict[Any, Any]:
    """Adds up numbers or tensors by their keys."""
    totals: dict[Any, Any] = {}
    for name, value in (item for part in parts for item in part.items()):
        totals[name] = totals.get(name, 0) + value
    return totals
