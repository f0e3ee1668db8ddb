"""Patches that give the same result sooner: fused kernels, torch.compile, and fewer host synchronizations."""
