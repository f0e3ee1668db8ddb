"""Experts across ranks."""

from sennit.moe.sharded import shard_experts

__all__ = ["shard_experts"]
