"""Starts the suite's ranks: one on each GPU over NCCL, several on the only GPU over gloo, or on the stand-in."""

import os
import pickle
import tempfile
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from sennit.core.launch import run_ranks, start_server

REHEARSING = "SENNIT_REHEARSAL" in os.environ
GPUS = torch.cuda.device_count()
RANKS = GPUS if GPUS > 1 else 4
PRELOAD = ("gpu_ranks", "parity")
TIMEOUT = 240

needs_hardware = pytest.mark.skipif(REHEARSING, reason="the stand-in cannot run code that is compiled for a GPU")
needs_even_ranks = pytest.mark.skipif(RANKS % 2 == 1, reason=f"tp=2 and pp=2 do not divide {RANKS} ranks")


def without_trials():
    """Each new shape would take a minute or two. So `kernels="auto"` gets no time, and takes PyTorch's operators."""
    return mock.patch("sennit.kernels.selection.choice.TRIAL_SECONDS", 0)


def device_here():
    """Within it, this process has a GPU."""
    if not REHEARSING:
        return without_trials()
    from stand_in import StandIn

    return StandIn()


def on_gpus(function, *args):
    """Each rank's result. Ranks take many seconds to start on a GPU, so give them several cases at once."""
    if GPUS == 1:
        return on_one_gpu(function, *args)
    return run_ranks(_with_device, RANKS, function, args, timeout=TIMEOUT, preload=PRELOAD)


def _with_device(function, args):
    with device_here():
        return function(*args)


def on_one_gpu(function, *args):
    """NCCL wants a GPU for each rank, so these ranks talk through gloo. A rehearsal leaves them on the CPU."""
    if REHEARSING:
        start_server(PRELOAD)
    with tempfile.TemporaryDirectory() as name:
        folder, method = Path(name), "forkserver" if REHEARSING else "spawn"
        (folder / "call").write_bytes(pickle.dumps((function, args)))
        torch.multiprocessing.start_processes(_sharing_rank, (folder,), nprocs=RANKS, start_method=method)
        return [pickle.loads((folder / str(rank)).read_bytes()) for rank in range(RANKS)]


def _sharing_rank(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    store = dist.FileStore(str(folder / "store"), RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS, timeout=timedelta(seconds=TIMEOUT))
    function, args = pickle.loads((folder / "call").read_bytes())
    device = torch.device("cpu" if REHEARSING else "cuda:0")
    with mock.patch("sennit.core.world._choose_device", return_value=device), _through_the_host(), without_trials():
        (folder / str(rank)).write_bytes(pickle.dumps(function(*args)))
    dist.barrier()
    dist.destroy_process_group()


@contextmanager
def _through_the_host():
    """Of gloo's calls, only broadcast and all_reduce take CUDA tensors in every version. The others get host copies."""

    def collective(run):
        def staged(*args, async_op=False, **keywords):
            names = [name for name in keywords if name.startswith(("output", "input"))]
            output, source, *rest = (*args, *(keywords.pop(name) for name in names if "split" not in name))
            outputs = output if isinstance(output, list) else [output]
            copies = [torch.empty_like(each, device="cpu") for each in outputs]
            run(copies if outputs is output else copies[0], source.detach().cpu(), *rest, **keywords)
            for each, copy in zip(outputs, copies, strict=True):
                each.detach().copy_(copy)
            return SimpleNamespace(wait=lambda: True, is_completed=lambda: True) if async_op else None

        return staged

    send, recv = dist.ProcessGroup.send, dist.ProcessGroup.recv

    def staged_send(group, tensors, *args):
        return send(group, [each.detach().to("cpu", copy=True) for each in tensors], *args)

    def staged_recv(group, tensors, *args):
        copies = [torch.empty_like(each, device="cpu") for each in tensors]
        work = recv(group, copies, *args)

        def wait():
            work.wait()
            for each, copy in zip(tensors, copies, strict=True):
                each.data.copy_(copy)
            return True

        return SimpleNamespace(wait=wait)

    # The names that end in "single" are those of newer versions.
    names = ["all_to_all_single", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor"]
    with ExitStack() as patches:
        for name in (name for name in (*names, "all_gather_single", "reduce_scatter_single") if hasattr(dist, name)):
            patches.enter_context(mock.patch.object(dist, name, collective(getattr(dist, name))))
        patches.enter_context(mock.patch.multiple(dist.ProcessGroup, send=staged_send, recv=staged_recv))
        yield
