"""An MoE layer for users' own models, and expert parallelism for one block without the engine."""

import importlib
from typing import TYPE_CHECKING, Any

from sennit.moe.layer import MoE

if TYPE_CHECKING:
    from sennit.parallel.expert.layer import shard_experts

__all__ = ["MoE", "shard_experts"]


def __getattr__(name: str) -> Any:
    # Expert parallelism itself imports the layer from here, so it can be imported only later.
    if name == "shard_experts":
        return importlib.import_module("sennit.parallel.expert.layer").shard_experts
    raise AttributeError(f"module 'sennit.moe' has no attribute {name!r}")
