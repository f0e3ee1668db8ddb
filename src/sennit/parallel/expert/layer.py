"""Makes a module of experts expert-parallel.

The seam is the experts interface of transformers: `forward(hidden, top_k_index, top_k_weights)` over stacked weights,
with flags for bias, transposition and gating. The router that calls it stays the model's own.
"""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sennit.core.collectives import gather_from, scatter_to
from sennit.core.layout import even_lengths
from sennit.core.randomness import seeded
from sennit.core.replay import is_replaying, remembered
from sennit.core.torch_private import children_of, is_in_backward
from sennit.core.world import Group
from sennit.errors import ModelError
from sennit.kernels.experts.main_grad import MainGrad, Postponed
from sennit.model.dense_experts import has_row_for_each_choice, route_dense_experts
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
        self.is_needed: Tensor | None = None
        """During a pass, [tokens]: false for padding that the loss cannot depend on. That goes to no expert."""
        self.backward_reads_output = True
        """If not, the block's second run under activation checkpointing needs no down projection and no combine."""
        replace_forward(module, Patch.SHARDING, self)

    @staticmethod
    def take_over(module: nn.Module, group: Group, tensor: Group = ALONE) -> "ShardedStacks | ShardedList":
        if is_patched(module, Patch.SHARDING) and getattr(module, "ranks", None) is None:
            raise ModelError(f"This {type(module).__name__} is sharded already. Shard a fresh copy of the model.")
        return (ShardedList if isinstance(module, ExpertList) else ShardedStacks)(module, group, tensor)

    @property
    def held(self) -> list[int]:
        return self.placement.held[self.group.index]

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        hidden = hidden_states.reshape(-1, hidden_states.shape[-1])  # [tokens, hidden]
        index = top_k_index.reshape(-1, top_k_index.shape[-1]).long()  # [tokens, k]
        is_needed = remembered(lambda: self.is_needed)
        if is_needed is not None and len(is_needed) == len(index):
            index = index.masked_fill(~is_needed[:, None], self.placement.experts)
        if has_row_for_each_choice(self.module):
            index, top_k_weights = index.T.reshape(-1, 1), top_k_weights.T
        weights, lengths = top_k_weights.reshape(index.shape), even_lengths(len(index), self.tensor.size)
        needs_output = self.backward_reads_output or not is_replaying()
        if self.tensor.size > 1:
            hidden, weights, index = (scatter_to(self.tensor, rows, 0) for rows in (hidden, weights, index))
        if self.group.size == 1:
            output = self._run_here(hidden, index, weights, None, needs_output)
        else:
            output = self._run_everywhere(hidden, index, weights, needs_output)
        if not needs_output:
            # Nothing depends on these values. If anything did, NaN would not let it pass unseen.
            return torch.full_like(hidden_states, torch.nan).requires_grad_(output.requires_grad).clone()
        if self.tensor.size > 1:
            output = gather_from(self.tensor, output, 0, lengths)
        if output.shape != hidden_states.shape:
            # Not a view: FSDP would lose its hook on one if the model then added to it in place.
            output = output.view(hidden_states.shape).clone()
        return output.to(hidden_states.dtype)

    def _run_everywhere(self, hidden: Tensor, index: Tensor, weights: Tensor, needs_output: bool) -> Tensor:
        """Half of this rank's experts work on the tokens that stay during the dispatch, and half during the combine."""
        dispatcher = remembered(lambda: Dispatcher.plan(index, self.placement, self.group, self._keeps_own(hidden)))

        def run_staying(second_half: bool) -> list[Tensor]:
            if (slots := dispatcher.staying) is None:
                return []
            slots = slots.masked_fill((slots >= len(self.held) // 2) != second_half, self.placement.experts)
            return [self._run_here(hidden, slots, weights, None, needs_output)]

        postponed = Postponed(self._main_grads_to_postpone(hidden))
        arriving = dispatcher.dispatch(hidden, weights, meanwhile=postponed.run)
        own = run_staying(False)
        arrived, arrived_weights, slots = arriving()
        results = self._run_here(arrived, slots.long(), arrived_weights, dispatcher.routed, needs_output)
        if arrived.requires_grad and postponed.main_grads:
            results.register_hook(postponed.begin)
        # A checkpoint stops its second run at the last tensor that backward needs. No exchange may then be under way.
        returning = None if is_in_backward() else dispatcher.combine(results)
        own += run_staying(True)
        if not needs_output:
            return results
        (output,) = (returning or dispatcher.combine(results))()
        return output + (own[0] + own[1]) if own else output

    def _keeps_own(self, hidden: Tensor) -> bool:
        return False

    def _main_grads_to_postpone(self, hidden: Tensor) -> list[MainGrad]:
        return []

    def _run_here(
        self, hidden: Tensor, slots: Tensor, weights: Tensor, routed: int | None, needs_output: bool
    ) -> Tensor:
        raise NotImplementedError


class ShardedStacks(ShardedExperts):
    def __init__(self, module: Any, group: Group, tensor: Group) -> None:
        super().__init__(module, group, tensor)
        self.stacked = Stacked(module)

    def _keeps_own(self, hidden: Tensor) -> bool:
        # The CPU takes one expert at a time anyway. On a GPU each further call passes over all weight gradients.
        return hidden.is_cpu and self.stacked.can_run_in_parts()

    def _main_grads_to_postpone(self, hidden: Tensor) -> list[MainGrad]:
        # On the CPU an expert's rows would have left the cache by then.
        return [] if hidden.is_cpu else list(self.stacked.main_grads.values())

    def _run_here(
        self, hidden: Tensor, slots: Tensor, weights: Tensor, routed: int | None, needs_output: bool
    ) -> Tensor:
        return self.stacked(hidden, slots, weights, routed, needs_output)


class ShardedList(ShardedExperts):
    def __init__(self, module: Any, group: Group, tensor: Group) -> None:
        super().__init__(module, group, tensor)
        self.members: list[nn.Module] = list(module) if module.ranks else [module[expert] for expert in self.held]
        self._is_trainable = any(parameter.requires_grad for parameter in module.parameters())

    def _run_here(
        self, hidden: Tensor, slots: Tensor, weights: Tensor, routed: int | None, needs_output: bool
    ) -> Tensor:
        # Dropout here draws other amounts on each rank, and TP ranks must go on from the same generator state.
        with seeded(int(torch.randint(2**31, ())) + self.group.index + self.tensor.index, hidden.device):
            output = run_modules(self.members, hidden, slots, weights)
        # A rank with no expert still has to join the exchange in backward.
        return output.requires_grad_() if self._is_trainable and torch.is_grad_enabled() else output


def shard_experts(block: Block, group: dist.ProcessGroup | None = None) -> Block:
    """Makes the experts in `block` expert-parallel over `group` (by default all ranks), in place, and returns it.

    Each rank keeps only its own experts, as new parameters, so make the optimizer afterwards. Ranks must start from
    the same weights, and call the block together. An expert's gradient is the sum over all ranks' tokens. The other
    gradients, the router's among them, come from this rank's tokens alone.
    """
    route_dense_experts(block)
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
