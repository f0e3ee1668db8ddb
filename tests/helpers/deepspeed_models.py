"""A small model as a DeepSpeed script would write it, for Sennit's adapter and for DeepSpeed itself."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from sennit.compat.deepspeed import MoE

HIDDEN = 8
EXPERTS = "deepspeed_experts."
DETERMINED = {"use_rts": False, "top2_2nd_expert_sampling": False, "min_capacity": 0}


def mlp():
    return nn.Sequential(nn.Linear(HIDDEN, 12), nn.Tanh(), nn.Linear(12, HIDDEN))


class Net(nn.Module):
    """Dense and MoE layers alternate."""

    def __init__(self, experts=(4, 4), ep=(1, 1), layer=MoE, **options):
        super().__init__()
        self.dense = nn.ModuleList(nn.Linear(HIDDEN, HIDDEN) for _ in experts)
        self.sparse = nn.ModuleList(layer(HIDDEN, mlp(), *sizes, **options) for sizes in zip(experts, ep, strict=True))

    def forward(self, hidden, labels):
        balance = 0
        for dense, sparse in zip(self.dense, self.sparse, strict=True):
            output, aux_loss, _ = sparse(dense(hidden))
            hidden, balance = hidden + output, balance + aux_loss
        return F.cross_entropy(hidden.float(), labels) + 0.01 * balance


def rank():
    return dist.get_rank() if dist.is_initialized() else 0


def whole_state(experts=(4, 4), **options):
    """Weights with all experts, each unlike the others."""
    generator = torch.Generator().manual_seed(1)
    shapes = Net(experts, **options).state_dict()
    return {name: torch.randn(value.shape, generator=generator) * 0.4 for name, value in shapes.items()}


def whole_name(model, name):
    """The name that one of this rank's parameters has with ep_size=1."""
    if EXPERTS not in name:
        return name
    layer, (start, end) = model.sparse[int(name.split(".")[1])], name.split(EXPERTS)
    local, rest = end.split(".", 1)
    return f"{start}{EXPERTS}{rank() % layer.ep_size * layer.num_local_experts + int(local)}.{rest}"


def load(model, state):
    model.load_state_dict({name: state[whole_name(model, name)] for name in model.state_dict()})
    return model


def batch(step, of_rank, rows=16):
    hidden = torch.randn(rows, HIDDEN, generator=torch.Generator().manual_seed(100 * step + of_rank))
    return hidden, hidden.argmax(dim=1)


def train(engine, steps, same_batch=False):
    losses = []
    for step in steps:
        loss = engine(*batch(0 if same_batch else step, rank()))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    return losses
