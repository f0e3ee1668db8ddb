"""Gives all ranks one commit of a Hub model, with few requests. Nothing here waits for a rank that never asks."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

ANSWER_TIMEOUT = timedelta(minutes=2)


def pin_commit(name: str, hub: Mapping[str, Any]) -> str | None:
    """The commit that `hub["revision"]` means. At a commit, a file in the cache needs no request.

    None for a folder, and if neither the Hub nor the cache knows. Reading the config then says why.
    """
    if os.path.exists(name):
        return None
    revision = hub.get("revision") or "main"
    keywords = {key: hub[key] for key in ("cache_dir", "token", "local_files_only", "subfolder") if key in hub}

    def look_up() -> str | None:
        with suppress(Exception):  # The Hub's client has many unrelated types.
            return hf_hub_download(name, "config.json", revision=revision, dry_run=True, **keywords).commit_hash
        return None

    if (commit := _once_for_all_ranks(f"{name}@{revision}", look_up)) not in (None, revision):
        with download_lock(name, hub), suppress(Exception):
            hf_hub_download(name, "config.json", revision=commit, **keywords)
            # A cache that was only ever asked for the commit could not find it by its branch when offline.
            reference = _cache(hub) / _folder_name(name) / "refs" / revision
            if not reference.exists() or reference.read_text() != commit:
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(str(commit))
    return commit


@contextmanager
def download_lock(name: str, hub: Mapping[str, Any]) -> Iterator[None]:
    """Of the ranks that share a cache, the first downloads, and the others then find the files there."""
    with ExitStack() as held:
        if not os.path.exists(name):
            with suppress(OSError):  # Nothing is downloaded into a cache that is read-only.
                (locks := _cache(hub) / ".locks" / _folder_name(name)).mkdir(parents=True, exist_ok=True)
                held.enter_context(WeakFileLock(locks / "sennit.lock"))
        yield


def _once_for_all_ranks(question: str, answer: Callable[[], str | None]) -> str | None:
    """The first rank to ask finds the answer, and leaves it in the job's store. If it fails, each tries for itself."""
    with suppress(dist.DistError):
        if (store := _job_store()) is not None:
            rank = dist.get_rank() if dist.is_initialized() else os.environ.get("RANK")
            # A job that asks again may have pushed to the branch since, so each time is a question of its own.
            key = f"sennit/commit/{question}/{store.add(f'sennit/asked/{question}/{rank}', 1)}"
            if store.add(f"{key}/askers", 1) == 1:
                store.set(key, (found := answer()) or "")
                return found
            store.wait([key], ANSWER_TIMEOUT)
            return store.get(key).decode() or answer()
    return answer()


def _job_store() -> dist.Store | None:
    if dist.is_initialized():
        group: Any = dist.group.WORLD
        return group.get_group_store()
    # torchrun's own store is there before any process group, and outlasts a restart.
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=ANSWER_TIMEOUT)
        return dist.PrefixStore(f"attempt-{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    return None


def _cache(hub: Mapping[str, Any]) -> Path:
    return Path(hub.get("cache_dir") or constants.HF_HUB_CACHE).expanduser()


def _folder_name(name: str) -> str:
    return f"models--{name.replace('/', '--')}"
