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
from sennit.kernels.dispatch.rows import Rows
from sennit.kernels.experts.main_grad import MainGrad, Postponed
from sennit.kernels.table import Kernel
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
HALVES_FROM_IF_FROZEN = 256
"""The rows for an expert from each half of the tokens, below which a GPU does not take the halves apart.

Each half reads all weights. With fewer rows than this, reading them takes an H100 longer than multiplying by them.
"""
HALVES_FROM_IF_TRAINED = 768
"""Each half also adds to the fp32 sum of the weights' gradients, which moves four times the bytes.

Where that sum is a pass of its own, no arithmetic hides it, and it takes four times as many rows again to pay.
"""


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
        self.dispatch_kernel: Kernel | None = None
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
        hidden = hidden_states.flatten(0, -2)  # [tokens, hidden]
        index = top_k_index.flatten(0, -2).long()  # [tokens, k]
        is_needed = remembered(lambda: self.is_needed)
        if is_needed is not None and len(is_needed) == len(index):
            index = index.masked_fill(~is_needed[:, None], self.placement.experts)
        if has_row_for_each_choice(self.module):
            index, top_k_weights = index.T.reshape(-1, 1), top_k_weights.T
        weights = top_k_weights if top_k_weights.shape == index.shape else top_k_weights.reshape(index.shape)
        lengths = even_lengths(len(index), self.tensor.size)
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
        """The experts work while the all-to-alls are under way, in one of two manners.

        On a GPU the tokens go in two halves, and one half travels while the other is computed. On a CPU the tokens
        that stay are not sent: half of the experts take them during the dispatch, and half during the combine.
        """
        dispatchers = remembered(lambda: self._plan(hidden, index))

        def run_staying(second_half: bool) -> list[Tensor]:
            if (slots := dispatchers[0].staying) is None:
                return []
            slots = slots.masked_fill((slots >= len(self.held) // 2) != second_half, self.placement.experts)
            return [self._run_here(hidden, slots, weights, None, needs_output)]

        postponed = Postponed(self._main_grads_to_postpone(hidden))
        lengths = [dispatcher.itinerary.tokens for dispatcher in dispatchers]
        parts = zip(hidden.split(lengths), weights.split(lengths), strict=True) if lengths[1:] else [(hidden, weights)]
        arrivals = [
            dispatcher.dispatch(*part, meanwhile=postponed.run)
            for dispatcher, part in zip(dispatchers, parts, strict=True)
        ]
        own = run_staying(False)
        results, returns = [], []
        for dispatcher, arrival in zip(dispatchers, arrivals, strict=True):
            arrived, arrived_weights, slots = arrival()
            results.append(self._run_here(arrived, slots, arrived_weights, dispatcher.routed, needs_output))
            if arrived.requires_grad and postponed.main_grads:
                results[-1].register_hook(postponed.begin)
            # A checkpoint stops its second run at the last tensor that backward needs, and would strand an exchange.
            if not is_in_backward():
                returns.append(dispatcher.combine(results[-1]))
        own += run_staying(True)
        if not needs_output:
            return results[0]
        returns = returns or list(map(Dispatcher.combine, dispatchers, results))
        outputs = [wait()[0] for wait in returns]
        output = torch.cat(outputs) if outputs[1:] else outputs[0]
        return output + (own[0] + own[1]) if own else output

    def _plan(self, hidden: Tensor, index: Tensor) -> list[Dispatcher]:
        rows = self.dispatch_kernel.implementation if self.dispatch_kernel else Rows()
        return Dispatcher.plan(index, self.placement, self.group, rows, **self._overlap(hidden))

    def _overlap(self, hidden: Tensor) -> dict[str, Any]:
        """Keywords for `Dispatcher.plan`."""
        return {}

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

    def _overlap(self, hidden: Tensor) -> dict[str, Any]:
        if not self.stacked.can_run_in_parts():
            return {}
        if hidden.is_cpu:
            return {"keeps_own": True}
        if not self.stacked.main_grads:
            return {"halves_from": HALVES_FROM_IF_FROZEN}
        return {"halves_from": HALVES_FROM_IF_TRAINED * (1 if self.stacked.adds_gradients_in_gemm else 4)}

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
            output = run_modules(self.members, hidden, slots.long(), weights)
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
