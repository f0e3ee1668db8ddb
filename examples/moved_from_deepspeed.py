"""A DeepSpeed script in which only the imports have changed. They were:

    import deepspeed
    from deepspeed.moe.layer import MoE
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

Run it with `torchrun --standalone --nproc-per-node=2 examples/moved_from_deepspeed.py`.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import TensorDataset

import sennit.compat.deepspeed as deepspeed
from sennit.compat.deepspeed.moe.layer import MoE
from sennit.compat.deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

FEATURES, HIDDEN, CLASSES = 8, 32, 4
CONFIG = {
    "train_batch_size": 64,
    "gradient_accumulation_steps": 2,
    "optimizer": {"type": "Adam", "params": {"lr": 0.01}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 5}},
    "zero_optimization": {"stage": 1},
    "gradient_clipping": 1.0,
    "steps_per_print": 4,
}


class Classifier(nn.Module):
    def __init__(self, ep_size):
        super().__init__()
        expert = nn.Sequential(nn.Linear(HIDDEN, 64), nn.GELU(), nn.Linear(64, HIDDEN))
        self.embed, self.head = nn.Linear(FEATURES, HIDDEN), nn.Linear(HIDDEN, CLASSES)
        self.moe = MoE(HIDDEN, expert, num_experts=4, ep_size=ep_size, k=2, capacity_factor=1.25)

    def forward(self, points):
        hidden = self.embed(points)
        mixed, aux_loss, _ = self.moe(hidden)
        return self.head(hidden + mixed), aux_loss


def main():
    deepspeed.init_distributed()
    torch.manual_seed(0)
    points = torch.randn(1536, FEATURES)
    data = TensorDataset(points, points[:, :CLASSES].argmax(dim=1))

    model = Classifier(ep_size=dist.get_world_size())
    groups = split_params_into_different_moe_groups_for_optimizer({"params": list(model.parameters()), "name": "all"})
    engine, _, loader, _ = deepspeed.initialize(model=model, model_parameters=groups, training_data=data, config=CONFIG)
    for inputs, labels in loader:
        logits, aux_loss = engine(inputs.to(engine.device))
        engine.backward(F.cross_entropy(logits, labels.to(engine.device)) + 0.01 * aux_loss)
        engine.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
