"""Trials of RoPE: whether a row's angles depend on the other rows of its pass, and whether a kernel computes them."""

import copy
import itertools
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from sennit.core.weights import own_buffers, own_parameters
from sennit.kernels.rope.operation import Rope
from sennit.kernels.rope.rotation import reference_rotate
from sennit.model.speed.rope import rope_function
from sennit.model.towers import modules_in_towers
from sennit.probe.rule import Unfit, Verdict, trial

FAR = 2**24
"""A position past any model's threshold."""


def length_dependent_ropes(model: nn.Module) -> dict[nn.Module, Verdict[None]]:
    """The RoPE modules whose frequencies may follow the longest row of a pass (longrope), or of earlier ones (dynamic).

    With any of them, rows may not be cut shorter or grouped otherwise than the user has said.
    """
    in_towers = modules_in_towers(model)
    found = {}
    for module in model.modules():
        is_rope = hasattr(module, "rope_type") and not own_parameters(module) and module not in in_towers
        if is_rope and not (verdict := _ignores_other_rows(module)):
            found[module] = verdict
    return found


def is_shown_to_follow_length(model: nn.Module) -> bool:
    return any(not verdict.crashed for verdict in length_dependent_ropes(model).values())


@trial
def _ignores_other_rows(rope: Any) -> None:
    layer_types = [(kind,) for kind in rope.rope_type] if isinstance(rope.rope_type, dict) else [()]
    for layer_type in layer_types:
        # Multimodal models have three positions for a token. The shape that a module does not take crashes.
        verdicts = [_keeps_angles(rope, axes, layer_type) for axes in ((), (3,))]
        decided = [verdict for verdict in verdicts if not verdict.crashed]
        if not decided:
            raise RuntimeError(verdicts[0].reason)
        if not all(decided):
            raise Unfit("a row's angles may change when a longer row shares its pass")


@trial
@torch.no_grad()
def _keeps_angles(rope: nn.Module, axes: tuple[int, ...], layer_type: tuple[str, ...]) -> None:
    twin = copy.deepcopy(rope).cpu()
    first_rows = []
    for last in (1, FAR):
        positions = torch.tensor([[0, 1], [0, last]]).expand(*axes, 2, 2)
        angles = twin(torch.zeros(2, 2, 1), positions, *layer_type)
        first_rows.append((angles[0] if isinstance(angles, tuple) else angles)[..., 0, :, :])
    if not torch.equal(*first_rows):
        raise Unfit("the angles differ")


@trial
def computes_rope(own: Callable[..., Any], form: Rope) -> None:
    """Whether a family's function is this form of RoPE. Random "angles" show any other use of cos and sin."""
    if 2 * form.pairs > form.width:
        raise Unfit("the heads are too narrow")
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu", dtype=torch.float32)
    query = draw(2, 7, 5, form.width)
    key = draw(2, 3, 5, form.width)
    cos = draw(2, 5, form.angles)
    sin = draw(2, 5, form.angles)
    for theirs, heads in zip(own(query, key, cos, sin), (query, key), strict=True):
        if not torch.allclose(theirs, reference_rotate(heads, cos, sin, form.pairs), atol=1e-5):
            raise Unfit("it computes something else")


def find_fusable_ropes(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[nn.Module, list[Rope]]]:
    """Each attention layer that calls its family's RoPE function, and the forms that this function computes."""
    pair_counts = set()
    for module in model.modules():
        pair_counts |= {len(buffer) for name, buffer in own_buffers(module).items() if name.endswith("inv_freq")}

    @cache
    def forms_of(own: Callable[..., Any], width: int) -> list[Rope]:
        # Most families repeat each angle, so that cos and sin are as wide as the part that turns.
        shapes = itertools.product(sorted(pair_counts), (2, 1))
        candidates = [Rope(dtype, width, pairs, pairs * repeats) for pairs, repeats in shapes]
        return [form for form in candidates if computes_rope(own, form)]

    for module in model.modules():
        own = rope_function(module)
        width = getattr(module, "head_dim", None)
        if own is not None and isinstance(width, int) and (forms := forms_of(own, width)):
            yield module, forms
