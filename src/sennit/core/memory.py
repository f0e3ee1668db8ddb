"""How much memory a rank has used."""

import resource
import sys

import torch


def peak_memory(device: torch.device) -> int:
    """In bytes, since the process started: a GPU's tensors, or on the CPU all that the process has held."""
    if device.type == "cuda":
        # The allocator keeps this count on the host, so nothing waits for the device.
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
