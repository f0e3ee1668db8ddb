"""Makes a module of experts expert-parallel.

The seam is the experts interface of transformers: `forward(hidden, top_k_index, top_k_weights)` over stacked weights,
with flags for bias, transposition and gating. The router that calls it stays the model's own.
"""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from sennit.errors import ModelError
from sennit.moe.dispatch import Trip, join_shares, take_share
from sennit.moe.experts import ExpertList, run_modules
from sennit.moe.placement import Placement
from sennit.moe.stacks import Stacked
from sennit.world import Group, seeded

Block = TypeVar("Block", bound=nn.Module)
ALONE = Group()


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    flags = ("has_gate", "has_bias", "is_transposed", "down_proj")
    return {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, ExpertList) or all(hasattr(module, flag) for flag in flags)
    }


def count_experts(module: Any) -> int:
    """Before its weights are cut."""
    return len(module) * (module.ranks or 1) if isinstance(module, ExpertList) else len(module.down_proj)


def require_separate_experts(model: nn.Module) -> None:
    """Experts that ranks share out see other tokens than the rest of the model, and than each other."""
    found, modules = find_experts(model), model.named_modules(remove_duplicate=False)
    layers = {f"{path}.": module for path, module in modules if module in found.values()}
    for path in found:
        if path.startswith(tuple(layers)):
            raise ModelError(f"{path} is inside another expert, so ranks cannot share it out. Use ep=1 and tp=1.")
    seen: dict[nn.Parameter, tuple[str, object]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owner = [(layers[path], name.removeprefix(path).split(".")[0]) for path in layers if name.startswith(path)]
        first_name, first_owner = seen.setdefault(parameter, (name, owner))
        if owner != first_owner:
            raise ModelError(
                f"{first_name} and {name} are one parameter, and an expert that ranks share out must own its "
                "weights. Give each a copy, or use ep=1 and tp=1."
            )


class ShardedExperts:
    """Takes the place of one experts module's `forward`. The caller cuts the weights to `placement`.

    The ranks of `tensor` hold the same tokens. Each takes a share of them to the experts.
    """

    def __init__(self, module: Any, group: Group, tensor: Group) -> None:
        self.module = module
        self.group = group
        self.tensor = tensor
        self.placement = Placement.even(count_experts(module), group.size)
        module.forward = self

    @staticmethod
    def take_over(module: nn.Module, group: Group, tensor: Group = ALONE) -> "ShardedStacks | ShardedList":
        if isinstance(module.forward, ShardedExperts) and getattr(module, "ranks", None) is None:
            raise ModelError(f"This {type(module).__name__} is sharded already. Shard a fresh copy of the model.")
        return (ShardedList if isinstance(module, ExpertList) else ShardedStacks)(module, group, tensor)

    @property
    def held(self) -> list[int]:
        return self.placement.held[self.group.index]

    def __call__(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        hidden = hidden_states.reshape(-1, hidden_states.shape[-1])  # [tokens, hidden]
        choices = top_k_index.reshape(-1, top_k_index.shape[-1]).long()  # [tokens, k]
        shares = top_k_weights.reshape(choices.shape)
        tokens = len(choices)
        if self.tensor.size > 1:
            hidden, shares, choices = take_share(self.tensor, hidden, shares, choices)
        if self.group.size == 1:
            output = self._run_here(hidden, choices, shares, None)
        else:
            trip = Trip.plan(choices, self.placement, self.group)
            arrived, shares, slots = trip.out(hidden, shares)
            output = trip.back(self._run_here(arrived, slots, shares, trip.routed))
        if self.tensor.size > 1:
            output = join_shares(self.tensor, output, tokens)
        if output.shape != hidden_states.shape:
            # Not a view: FSDP would lose its hook on one if the model then added to it in place.
            output = output.view(hidden_states.shape).clone()
        return output.to(hidden_states.dtype)

    def _run_here(
        self, hidden: torch.Tensor, slots: torch.Tensor, shares: torch.Tensor, routed: int | None
    ) -> torch.Tensor:
        raise NotImplementedError


class ShardedStacks(ShardedExperts):
    def __init__(self, module: Any, group: Group, tensor: Group) -> None:
        super().__init__(module, group, tensor)
        self.stacked = Stacked(module)

    def _run_here(
        self, hidden: torch.Tensor, slots: torch.Tensor, shares: torch.Tensor, routed: int | None
    ) -> torch.Tensor:
        return self.stacked(hidden, slots, shares, routed)


class ShardedList(ShardedExperts):
    def __init__(self, module: Any, group: Group, tensor: Group) -> None:
        super().__init__(module, group, tensor)
        self.members: list[nn.Module] = list(module) if module.ranks else [module[expert] for expert in self.held]
        self._is_trainable = any(parameter.requires_grad for parameter in module.parameters())

    def _run_here(
        self, hidden: torch.Tensor, slots: torch.Tensor, shares: torch.Tensor, routed: int | None
    ) -> torch.Tensor:
        # Dropout here draws other amounts on each rank, and TP ranks must go on from the same generator state.
        with seeded(int(torch.randint(2**31, ())) + self.group.index + self.tensor.index, hidden.device):
            output = run_modules(self.members, hidden, slots, shares)
        # A rank with no expert still has to join the exchange in backward.
        return output.requires_grad_() if self._is_trainable and torch.is_grad_enabled() else output


def shard_experts(block: Block, group: dist.ProcessGroup | None = None) -> Block:
    """Makes the experts in `block` expert-parallel over `group` (by default all ranks), in place, and returns it.

    Each rank keeps only its own experts, as new parameters, so make the optimizer afterwards. Ranks must start from
    the same weights, and call the block together. An expert's gradient is the sum over all ranks' tokens. The other
    gradients, the router's among them, come from this rank's tokens alone.
    """
    modules = find_experts(block)
    if not modules:
        raise ModelError(
            f"{type(block).__name__} has no stacked experts. Pass a transformers MoE block, or a sennit.moe.MoE."
        )
    if Group.of(group).size > 1:
        require_separate_experts(block)
    for module in modules.values():
        sharded = ShardedExperts.take_over(module, Group.of(group))
        if isinstance(sharded, ShardedList):
            module._modules = {name: expert for name, expert in module._modules.items() if expert in sharded.members}
            continue
        for name in sharded.stacked.names:
            whole, (owner, _, last) = module.get_parameter(name), name.rpartition(".")
            setattr(module.get_submodule(owner), last, nn.Parameter(whole.detach()[sharded.held], whole.requires_grad))
    return block
