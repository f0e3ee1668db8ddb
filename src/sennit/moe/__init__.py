"""Experts across ranks, and a layer of them for users' own models."""

from sennit.moe.layer import MoE
from sennit.moe.sharded import shard_experts

__all__ = ["MoE", "shard_experts"]
