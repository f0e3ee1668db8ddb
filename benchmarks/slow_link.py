"""A slow link between ranks of one machine: the loopback of a network namespace of our own, behind a token bucket."""

import os
import subprocess
import sys
import time

import psutil
import torch
import torch.distributed as dist

# Loopback's packets have up to 64 KiB, and a bucket that holds only one or two falls short of its rate.
BURST = 2**18
# More than TCP ever has under way, so that no packet is dropped and sent again.
QUEUE = 2**26


def behind_link(rate: float, command: list[str]) -> list[str]:
    """A command whose loopback carries `rate` bytes a second, both ways together. The machine's own is untouched."""
    shaping = f"tc qdisc add dev lo root tbf rate {8 * rate:.0f}bit burst {BURST} limit {QUEUE}"
    script = f'PATH="$PATH:/usr/sbin:/sbin" && ip link set lo up && {shaping} && exec "$@"'
    return ["unshare", "-n", *(["-r"] if os.geteuid() else []), "sh", "-c", script, "sh", *command]


def require_namespace() -> None:
    try:
        trial = subprocess.run(behind_link(1e6, ["true"]), capture_output=True, text=True)
    except OSError as error:
        cause = str(error)
    else:
        if trial.returncode == 0:
            return
        cause = trial.stderr.strip()
    sys.exit(
        f"The job slow-link cannot make its network namespace ({cause}). It needs Linux with unshare, ip and tc, and "
        "root or user namespaces. Name the other jobs with --jobs."
    )


def bytes_carried() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def measure_rate(expected: float, seconds: float = 0.5) -> float:
    """The bytes a second that all ranks together get across in an all-to-all."""
    ranks = dist.get_world_size()
    sent = torch.zeros(ranks, int(expected * seconds / ranks / (ranks - 1)), dtype=torch.uint8)
    received = torch.zeros_like(sent)
    dist.barrier()
    start = time.perf_counter()
    dist.all_to_all_single(received, sent)
    dist.barrier()
    return sent.numel() * (ranks - 1) / (time.perf_counter() - start)
