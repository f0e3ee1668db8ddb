"""LoRA: peft's adapters, turned into plain parameters of the modules that they update."""

from sennit.model.lora.wrapping import add_lora

__all__ = ["add_lora"]
