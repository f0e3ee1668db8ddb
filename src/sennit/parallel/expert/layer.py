"""Makes a module of experts expert-parallel.

The seam is the experts interface of transformers: `forward(hidden, top_k_index, top_k_weights)` over stacked weights,
with flags for bias, transposition and gating. The router that calls it stays the model's own.
"""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from sennit.core.collectives import gather_from, scatter_to
from sennit.core.layout import even_lengths
from sennit.core.randomness import seeded
from sennit.core.torch_private import children_of
from sennit.core.world import Group
from sennit.errors import ModelError
from sennit.model.patches import Patch, is_patched, replace_forward
from sennit.model.structure import count_experts, find_experts
from sennit.moe.experts import ExpertList, run_modules
from sennit.parallel.expert.dispatch import Dispatcher
from sennit.parallel.expert.placement import Placement
from sennit.parallel.expert.plan import require_separate_experts
from sennit.parallel.expert.stacks import Stacked

Block = TypeVar("Block", bound=nn.Module)
ALONE = Group()


class ShardedExperts:
    """Takes the place of one experts module's `forward`. The caller cuts the weights to `placement`.

    The ranks of `tensor` hold the same tokens. Each takes a share of them to the experts.
    """

    def __init__(self, module: Any, group: Group, tensor: Group) -> None:
        self.module = module
        self.group = group
        self.tensor = tensor
        self.placement = Placement.even(count_experts(module), group.size)
        replace_forward(module, Patch.SHARDING, self)

    @staticmethod
    def take_over(module: nn.Module, group: Group, tensor: Group = ALONE) -> "ShardedStacks | ShardedList":
        if is_patched(module, Patch.SHARDING) and getattr(module, "ranks", None) is None:
            raise ModelError(f"This {type(module).__name__} is sharded already. Shard a fresh copy of the model.")
        return (ShardedList if isinstance(module, ExpertList) else ShardedStacks)(module, group, tensor)

    @property
    def held(self) -> list[int]:
        return self.placement.held[self.group.index]

    def __call__(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        hidden = hidden_states.reshape(-1, hidden_states.shape[-1])  # [tokens, hidden]
        index = top_k_index.reshape(-1, top_k_index.shape[-1]).long()  # [tokens, k]
        weights, lengths = top_k_weights.reshape(index.shape), even_lengths(len(index), self.tensor.size)
        if self.tensor.size > 1:
            hidden, weights, index = (scatter_to(self.tensor, rows, 0) for rows in (hidden, weights, index))
        if self.group.size == 1:
            output = self._run_here(hidden, index, weights, None)
        else:
            dispatcher = Dispatcher.plan(index, self.placement, self.group)
            arrived, weights, slots = dispatcher.dispatch(hidden, weights)
            output = dispatcher.combine(self._run_here(arrived, slots, weights, dispatcher.routed))
        if self.tensor.size > 1:
            output = gather_from(self.tensor, output, 0, lengths)
        if output.shape != hidden_states.shape:
            # Not a view: FSDP would lose its hook on one if the model then added to it in place.
            output = output.view(hidden_states.shape).clone()
        return output.to(hidden_states.dtype)

    def _run_here(
        self, hidden: torch.Tensor, slots: torch.Tensor, top_k_weights: torch.Tensor, routed: int | None
    ) -> torch.Tensor:
        raise NotImplementedError


class ShardedStacks(ShardedExperts):
    def __init__(self, module: Any, group: Group, tensor: Group) -> None:
        super().__init__(module, group, tensor)
        self.stacked = Stacked(module)

    def _run_here(
        self, hidden: torch.Tensor, slots: torch.Tensor, top_k_weights: torch.Tensor, routed: int | None
    ) -> torch.Tensor:
        return self.stacked(hidden, slots, top_k_weights, routed)


class ShardedList(ShardedExperts):
    def __init__(self, module: Any, group: Group, tensor: Group) -> None:
        super().__init__(module, group, tensor)
        self.members: list[nn.Module] = list(module) if module.ranks else [module[expert] for expert in self.held]
        self._is_trainable = any(parameter.requires_grad for parameter in module.parameters())

    def _run_here(
        self, hidden: torch.Tensor, slots: torch.Tensor, top_k_weights: torch.Tensor, routed: int | None
    ) -> torch.Tensor:
        # Dropout here draws other amounts on each rank, and TP ranks must go on from the same generator state.
        with seeded(int(torch.randint(2**31, ())) + self.group.index + self.tensor.index, hidden.device):
            output = run_modules(self.members, hidden, slots, top_k_weights)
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
            for name in [name for name, expert in children_of(module).items() if expert not in sharded.members]:
                delattr(module, name)
            continue
        for name in sharded.stacked.names:
            whole, (owner, _, last) = module.get_parameter(name), name.rpartition(".")
            setattr(module.get_submodule(owner), last, nn.Parameter(whole.detach()[sharded.held], whole.requires_grad))
    return block
