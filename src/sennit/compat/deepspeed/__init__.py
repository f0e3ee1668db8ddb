"""DeepSpeed's names on Sennit's engine. The modules lie where DeepSpeed's do, so only an import's start changes."""

from sennit.compat.deepspeed.moe.layer import MoE
from sennit.compat.deepspeed.moe.sharded_moe import top1gating, top2gating, topkgating
from sennit.compat.deepspeed.moe.utils import is_moe_param, split_params_into_different_moe_groups_for_optimizer
from sennit.compat.deepspeed.start import add_config_arguments, init_distributed, initialize
from sennit.compat.deepspeed.utils import safe_get_full_grad

__all__ = [
    "MoE",
    "add_config_arguments",
    "init_distributed",
    "initialize",
    "is_moe_param",
    "safe_get_full_grad",
    "split_params_into_different_moe_groups_for_optimizer",
    "top1gating",
    "top2gating",
    "topkgating",
]
