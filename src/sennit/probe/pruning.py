"""Trials of a model that is to lose experts: whether an expert can be taken out, and whether what is left can run."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from sennit.core.world import HOST
from sennit.model.building.from_config import build_model
from sennit.model.structure import find_experts
from sennit.probe.cuts import experts_in_each_layer, find_cuts, find_groups, with_experts
from sennit.probe.experts import route_dense_experts
from sennit.probe.ghost import SHAPE_ONLY, SkipMatmuls, example_inputs, ghost_of, use_portable_attention
from sennit.probe.rule import Unfit, trial
from sennit.probe.shrink import PLAIN_EXPERTS
from sennit.probe.twin import sample_ids, small_twin

Seen = dict[str, tuple[Tensor, Tensor]]
"""By the path of a layer's experts: the tokens' choices, [tokens, k], and the experts' output."""


@trial
@torch.no_grad()
def experts_can_be_cut(model: Any) -> None:
    """Cutting gives the experts that stay new numbers. That is right only if nothing else knows the old ones.

    So a twin's experts are shuffled within their groups, in all tensors that a cut would touch, and each token must
    then find the same experts, with the same result. A table from tokens to experts fails this, and so do groups that
    the config does not name. Then the twin is cut, and must run.
    """
    twin = small_twin(model)
    route_dense_experts(twin)
    experts = experts_in_each_layer(twin)
    groups, _ = find_groups(twin.config)
    keep = experts - groups
    values = with_experts(twin.config.to_dict(), twin.config, experts, keep)
    smaller = build_model(type(twin.config).from_dict(values), False, PLAIN_EXPERTS, "cpu").eval()
    route_dense_experts(smaller)
    cuts = find_cuts(twin, smaller, keep)

    inputs = {"input_ids": sample_ids(twin, 2, 16), "use_cache": False}
    before = _watch(twin, inputs)
    generator = torch.Generator().manual_seed(0)
    orders = [_shuffle(experts, groups, generator) for _ in find_experts(twin)]  # [experts]: old numbers, by new
    tensors = twin.state_dict()
    for name, cut in cuts.items():
        tensors[name].copy_(tensors[name].index_select(cut.dim, orders[cut.layer]))
    after = _watch(twin, inputs)
    for path, order in zip(find_experts(twin), orders, strict=True):
        if path not in before:
            raise Unfit(f"text never reaches {path}, so those experts cannot be scored")
        choices, output = before[path]
        new_choices, new_output = after[path]
        if not torch.equal(choices.sort().values, order[new_choices].sort().values):
            raise Unfit(f"the router of {path} picks experts by their numbers, as hash routing does")
        if not (new_output - output).norm() <= 1e-4 * output.norm():
            raise Unfit(f"the result of {path} depends on the experts' numbers")

    kept = torch.arange(experts).view(groups, -1)[:, 1:].flatten()
    smaller.load_state_dict(tensors | {name: tensors[name].index_select(cut.dim, kept) for name, cut in cuts.items()})
    for path, (choices, output) in _watch(smaller, inputs).items():
        if choices.max() >= keep or not output.isfinite().all():
            raise Unfit(f"{path} does not work with fewer experts")


@trial
@torch.no_grad()
def routers_run(skeleton: nn.Module) -> int:
    """At the model's real size, which a twin does not have. Finds the most experts that a token goes to."""
    ghost = ghost_of(skeleton, HOST).eval()
    use_portable_attention(ghost, SHAPE_ONLY)
    with SkipMatmuls():
        seen = _watch(ghost, example_inputs(ghost))
    return max(choices.shape[1] for choices, _ in seen.values())


def _shuffle(experts: int, groups: int, generator: torch.Generator) -> Tensor:
    """A random order within each group, in which no expert keeps its place."""
    cycles = torch.rand(groups, experts // groups, generator=generator).argsort()
    cycles += torch.arange(0, experts, experts // groups)[:, None]
    return torch.empty(experts, dtype=torch.int64).scatter_(0, cycles.flatten(), cycles.roll(1, dims=1).flatten())


def _watch(model: nn.Module, inputs: dict[str, Any]) -> Seen:
    seen: Seen = {}

    def note(path: str, _: nn.Module, args: Any, kwargs: Any, output: Tensor) -> None:
        choices = args[1] if len(args) > 1 else kwargs["top_k_index"]
        seen[path] = choices.flatten(0, -2).long(), output.clone()

    layers = find_experts(model).items()
    hooks = [layer.register_forward_hook(partial(note, path), with_kwargs=True) for path, layer in layers]
    model(**inputs)
    for hook in hooks:
        hook.remove()
    return seen
