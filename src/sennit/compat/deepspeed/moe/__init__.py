"""DeepSpeed's MoE layer and its gates."""
