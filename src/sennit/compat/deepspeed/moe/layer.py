"""DeepSpeed's MoE layer, with its attribute paths and state-dict keys, on Sennit's dispatch."""

import copy
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from sennit.compat.deepspeed.moe import routing
from sennit.core.layout import Layout
from sennit.core.world import World
from sennit.errors import LayoutError, OptionError
from sennit.model.patches import Patch, is_patched
from sennit.moe.experts import ExpertList
from sennit.options import Options, require_choice, require_count, require_number
from sennit.parallel.expert.layer import ShardedExperts

JITTER = 0.01


@dataclass(eq=False, repr=False)
class TopKGate(nn.Module):
    model_dim: int
    num_experts: int
    k: int
    capacity_factor: float
    eval_capacity_factor: float
    min_capacity: int
    noisy_gate_policy: str | None
    drop_tokens: bool
    use_rts: bool
    top2_2nd_expert_sampling: bool

    def __post_init__(self) -> None:
        super().__init__()
        routing.check_gate(self.num_experts, self.k, self.capacity_factor, self.min_capacity)
        require_number("eval_capacity_factor", self.eval_capacity_factor)
        require_choice("noisy_gate_policy", self.noisy_gate_policy, routing.NOISE_POLICIES)
        self.wg = nn.Linear(self.model_dim, self.num_experts, bias=False)

    def forward(self, tokens: torch.Tensor, used_token: torch.Tensor | None) -> routing.Gating:
        tokens = tokens.float()
        noise = self.noisy_gate_policy if self.training else None
        if noise == "Jitter":
            tokens = tokens * torch.empty_like(tokens).uniform_(1 - JITTER, 1 + JITTER)
        with torch.autocast(tokens.device.type, enabled=False):
            logits = F.linear(tokens, self.wg.weight.float())
        factor = self.capacity_factor if self.training else self.eval_capacity_factor
        capacity = routing.capacity_of(logits, self.k, factor, self.min_capacity) if self.drop_tokens else None
        if self.k == 1:
            return routing.route_top1(logits, capacity, used_token, noise, self.use_rts)
        if self.k == 2:
            return routing.route_top2(logits, capacity, self.top2_2nd_expert_sampling)
        return routing.route_topk(logits, self.k, capacity, "probs")


class Experts(nn.Module):
    def __init__(self, expert: nn.Module, count: int, ep_size: int) -> None:
        super().__init__()
        self.deepspeed_experts = ExpertList((copy.deepcopy(expert) for _ in range(count)), ranks=ep_size)
        for parameter in self.parameters():
            vars(parameter).update(allreduce=False, group_name=f"ep_size_{ep_size}")

    @property
    def is_connected(self) -> bool:
        return is_patched(self.deepspeed_experts, Patch.SHARDING)


class MOELayer(nn.Module):
    def __init__(self, gate: TopKGate, experts: Experts) -> None:
        super().__init__()
        self.gate = gate
        self.experts = experts

    def forward(self, hidden: torch.Tensor, used_token: torch.Tensor | None = None) -> torch.Tensor:
        tokens = hidden.reshape(-1, hidden.shape[-1])
        self.l_aux, top_k_index, top_k_weights, self.exp_counts = self.gate(tokens, used_token)
        # Not a view: FSDP would lose its hook on one if the model then added to it in place.
        return self.experts.deepspeed_experts(tokens, top_k_index, top_k_weights).view(hidden.shape).clone()


class MoE(nn.Module):
    """Holds `num_experts / ep_size` copies of `expert`: this rank's. Returns `(output, aux_loss, counts)`.

    `use_tutel` and `enable_expert_tensor_parallelism` have no effect.
    """

    def __init__(
        self,
        hidden_size: int,
        expert: nn.Module,
        num_experts: int = 1,
        ep_size: int = 1,
        k: int = 1,
        capacity_factor: float = 1.0,
        eval_capacity_factor: float = 1.0,
        min_capacity: int = 4,
        use_residual: bool = False,
        noisy_gate_policy: str | None = None,
        drop_tokens: bool = True,
        use_rts: bool = True,
        use_tutel: bool = False,
        enable_expert_tensor_parallelism: bool = False,
        top2_2nd_expert_sampling: bool = True,
    ) -> None:
        super().__init__()
        for name, count in (("hidden_size", hidden_size), ("num_experts", num_experts), ("ep_size", ep_size)):
            require_count(name, count)
        if num_experts % ep_size:
            raise LayoutError(f"ep_size={ep_size} does not divide the {num_experts} experts. Use one that does.")
        self.num_experts = num_experts
        self.ep_size = ep_size
        self.num_local_experts = num_experts // ep_size
        self.use_residual = use_residual
        self.expert_group_name = f"ep_size_{ep_size}"
        gate = TopKGate(
            hidden_size,
            num_experts,
            k,
            capacity_factor,
            eval_capacity_factor,
            min_capacity,
            noisy_gate_policy,
            drop_tokens,
            use_rts,
            top2_2nd_expert_sampling,
        )
        self.deepspeed_moe = MOELayer(gate, Experts(expert, self.num_local_experts, ep_size))
        if use_residual:
            self.mlp = expert
            self.coefficient = nn.Linear(hidden_size, 2)

    def set_deepspeed_parallelism(self, use_data_before_expert_parallel_: bool = False) -> None:
        """Connects the layer to the other ranks' experts, for use without `initialize`. Call it on every rank."""
        if use_data_before_expert_parallel_:
            raise OptionError("use_data_before_expert_parallel_ is not supported: neighbours share experts. Unset it.")
        experts = self.deepspeed_moe.experts
        if self.ep_size > 1 and not experts.is_connected:
            layout = Layout.of(World.expected_size(), Options(ep=self.ep_size))
            ShardedExperts.take_over(experts.deepspeed_experts, World.join().split(layout.groups("ep")))

    def forward(
        self, hidden_states: torch.Tensor, used_token: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """As in DeepSpeed, only a layer with k=1 reads `used_token`."""
        if self.ep_size > 1 and not self.deepspeed_moe.experts.is_connected:
            raise LayoutError(
                f"With ep_size={self.ep_size} this rank has only some of the experts. "
                "Pass the model to initialize, or call the layer's set_deepspeed_parallelism(), first."
            )
        output = self.deepspeed_moe(hidden_states, used_token)
        if self.use_residual:
            dense = self.mlp(hidden_states)
            mix = self.coefficient(hidden_states).softmax(dim=-1)
            output = output * mix[..., :1] + (dense[0] if isinstance(dense, tuple) else dense) * mix[..., 1:]
        return output, self.deepspeed_moe.l_aux, self.deepspeed_moe.exp_counts
