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
from sennit.core.torch_private import children_of
from sennit.core.world import HOST, Group
from sennit.errors import ModelError
from sennit.kernels.dispatch.rows import Rows
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.table import Kernel
from sennit.model.dense_experts import has_row_for_each_choice
from sennit.model.patches import Patch, is_patched, replace_forward
from sennit.model.structure import count_experts, find_experts
from sennit.moe.experts import ExpertList, run_modules
from sennit.parallel.expert.dispatchers import choose_dispatcher
from sennit.parallel.expert.dispatchers.protocol import RoutedTokens
from sennit.parallel.expert.placement import Placement
from sennit.parallel.expert.plan import require_separate_experts
from sennit.parallel.expert.stacks import Stacked
from sennit.probe.experts import route_dense_experts

Block = TypeVar("Block", bound=nn.Module)
ALONE = Group()


class ShardedExperts:
    """Takes the place of one experts module's `forward`. The caller cuts the weights to `placement`.

    It is the `LocalExperts` of its dispatcher. The ranks of `tensor` hold the same tokens, and each takes a share
    of them to the experts.
    """

    def __init__(self, module: Any, group: Group, tensor: Group, device: torch.device) -> None:
        self.module = module
        self.group = group
        self.tensor = tensor
        self.placement = Placement.even(count_experts(module), group.size)
        self.is_needed: Tensor | None = None
        """During a pass, [tokens]: false for padding that the loss cannot depend on. That goes to no expert."""
        self.backward_reads_output = True
        """If not, the block's second run under activation checkpointing needs no down projection and no combine."""
        self.dispatch_kernel: Kernel | None = None
        self._dispatcher = choose_dispatcher(self, device)
        replace_forward(module, Patch.SHARDING, self)

    @staticmethod
    def take_over(
        module: nn.Module, group: Group, tensor: Group = ALONE, device: torch.device = HOST
    ) -> "ShardedStacks | ShardedList":
        if is_patched(module, Patch.SHARDING) and getattr(module, "ranks", None) is None:
            raise ModelError(f"This {type(module).__name__} is sharded already. Shard a fresh copy of the model.")
        return (ShardedList if isinstance(module, ExpertList) else ShardedStacks)(module, group, tensor, device)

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
            index = index.T.reshape(-1, 1)
            top_k_weights = top_k_weights.T
        weights = top_k_weights if top_k_weights.shape == index.shape else top_k_weights.reshape(index.shape)
        lengths = even_lengths(len(index), self.tensor.size)
        needs_output = self.backward_reads_output or not is_replaying()
        if self.tensor.size > 1:
            hidden, weights, index = (scatter_to(self.tensor, rows, 0) for rows in (hidden, weights, index))
        output = self._dispatcher(RoutedTokens(hidden, index, weights, needs_output), self)
        if not needs_output:
            # Nothing depends on these values. If anything did, NaN would not let it pass unseen.
            return torch.full_like(hidden_states, torch.nan).requires_grad_(output.requires_grad).clone()
        if self.tensor.size > 1:
            output = gather_from(self.tensor, output, 0, lengths)
        if output.shape != hidden_states.shape:
            # Not a view: FSDP would lose its hook on one if the model then added to it in place.
            output = output.view(hidden_states.shape).clone()
        return output.to(hidden_states.dtype)

    @property
    def rows(self) -> Rows:
        return self.dispatch_kernel.implementation if self.dispatch_kernel else Rows()

    @property
    def main_grads(self) -> list[MainGrad]:
        return []

    @property
    def adds_gradients_in_gemm(self) -> bool:
        return False

    def can_run_in_parts(self) -> bool:
        return False

    def run(self, hidden: Tensor, slots: Tensor, weights: Tensor, routed: int | None, needs_output: bool) -> Tensor:
        raise NotImplementedError


class ShardedStacks(ShardedExperts):
    def __init__(self, module: Any, group: Group, tensor: Group, device: torch.device) -> None:
        super().__init__(module, group, tensor, device)
        self.stacked = Stacked(module)

    @property
    def main_grads(self) -> list[MainGrad]:
        return list(self.stacked.main_grads.values())

    @property
    def adds_gradients_in_gemm(self) -> bool:
        return self.stacked.adds_gradients_in_gemm

    def can_run_in_parts(self) -> bool:
        return self.stacked.can_run_in_parts()

    def run(self, hidden: Tensor, slots: Tensor, weights: Tensor, routed: int | None, needs_output: bool) -> Tensor:
        return self.stacked(hidden, slots, weights, routed, needs_output)


class ShardedList(ShardedExperts):
    def __init__(self, module: Any, group: Group, tensor: Group, device: torch.device) -> None:
        super().__init__(module, group, tensor, device)
        self.members: list[nn.Module] = list(module) if module.ranks else [module[expert] for expert in self.held]
        self._is_trainable = any(parameter.requires_grad for parameter in module.parameters())

    def run(self, hidden: Tensor, slots: Tensor, weights: Tensor, routed: int | None, needs_output: bool) -> Tensor:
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
            whole = module.get_parameter(name)
            (owner, _, last) = name.rpartition(".")
            setattr(module.get_submodule(owner), last, nn.Parameter(whole.detach()[sharded.held], whole.requires_grad))
    return block
