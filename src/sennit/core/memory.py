"""How much memory a rank has used, and how much its machine has."""

import os
import resource
import sys
from contextlib import suppress
from pathlib import Path

import torch


def peak_memory(device: torch.device) -> int:
    """In bytes, since the process started: a GPU's tensors, or on the CPU all that the process has held."""
    if device.type == "cuda":
        # The allocator keeps this count on the host, so nothing waits for the device.
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def host_memory() -> int:
    """In bytes: the machine's, or less if a container or a scheduler has set a limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with suppress(OSError):
        own = Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip()
        for folder in (Path(own), *Path(own).parents):
            with suppress(OSError, ValueError):
                limits.append(int(Path("/sys/fs/cgroup", folder, "memory.max").read_text()))
    return min(limits)
