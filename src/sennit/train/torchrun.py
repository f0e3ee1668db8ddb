"""Joins the ranks that torchrun has started, also after it has restarted them."""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from sennit.core.world import start_process_group
from sennit.errors import RankError

POLL_SECONDS = 0.05


@contextmanager
def torchrun_group(timeout: timedelta) -> Iterator[None]:
    if dist.is_initialized():
        yield
        return
    store, rank, size = next(dist.rendezvous("env://"))
    # torchrun keeps its store over a restart, with the dead ranks' addresses in it, and its count of restarts can
    # differ between machines. So rank 0 gives each attempt a name of its own.
    attempt = _name_attempt(store, size) if rank == 0 else _ask_for_name(store)
    start_process_group(store=dist.PrefixStore(attempt, store), rank=rank, world_size=size, timeout=timeout)
    yield
    dist.destroy_process_group()


def _name_attempt(store: dist.Store, size: int) -> str:
    name = secrets.token_hex(8)
    answered = 0
    deadline = time.monotonic() + dist.constants.default_pg_timeout.total_seconds()
    while (joined := store.add(f"sennit/joined/{name}", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise RankError(f"Only {joined + 1} of {size} ranks have started. Look in the other machines' logs.")
        while answered < store.add("sennit/tickets", 0):
            answered += 1
            store.set(f"sennit/answer/{answered}", name)
        time.sleep(POLL_SECONDS)
    return name


def _ask_for_name(store: dist.Store) -> str:
    name = store.get(f"sennit/answer/{store.add('sennit/tickets', 1)}").decode()
    store.add(f"sennit/joined/{name}", 1)
    return name
