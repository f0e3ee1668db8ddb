"""Finds before the first step what would otherwise show at the first save, or at the export."""

import logging
import math
import os
import secrets
import time
from typing import Any, NamedTuple

from sennit.core import storage
from sennit.core.memory import host_memory
from sennit.core.world import World
from sennit.errors import StorageError
from sennit.files.checkpoint.folder import list_checkpoints
from sennit.plan.workload import show_bytes
from sennit.train.folder import RunFolder
from sennit.train.resume import Position
from sennit.train.settings import Settings

log = logging.getLogger("sennit")
SECONDS_TO_APPEAR = 10.0
"""A network file system may take a moment to show another machine's file."""
HOST_SHARE = 0.5
"""Of a machine's memory, that a copy for a background save may take unasked."""


def require_shared_folder(folder: RunFolder, world: World) -> None:
    """A collective. Each rank must find what rank 0 writes there, and be able to write too."""
    if world.size == 1:
        return
    trial = folder.draft / world.from_first(secrets.token_hex(8))
    with world.together():
        if world.rank == 0:
            folder.new_draft()
            trial.write_bytes(b"Can every rank see this?")
    try:
        with world.together():
            deadline = time.monotonic() + SECONDS_TO_APPEAR
            while not trial.exists():
                if time.monotonic() > deadline:
                    raise StorageError(
                        f"Rank {world.rank} does not see what rank 0 writes to {folder.path}, so no checkpoint could "
                        "be whole. Give --out a folder on a disk that all machines share, or a URL such as s3://bucket/run."
                    )
                time.sleep(0.1)
            trial.with_suffix(f".{world.rank}").write_bytes(b"And write here?")
    finally:
        # All ranks come here, with the same error or with none.
        with world.together():
            if world.rank == 0:
                storage.remove(folder.draft.parent)


class Sizes(NamedTuple):
    """In bytes, and never more than they will be."""

    checkpoint: int
    export: int

    @classmethod
    def of(cls, model: Any, settings: Settings, is_adapter: bool, also_merges: bool, stored_bytes: int) -> "Sizes":
        """`stored_bytes` are those of one weight in the model's files."""
        total = sum(parameter.numel() for parameter in model.parameters())
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        moments = 8 if settings.optimizer == "adamw" else 4
        whole = total * {"fp32": 4, "bf16": 2, "fp16": 2, "source": stored_bytes}.get(str(settings.export_dtype), 0.5)
        is_adapter_alone = is_adapter and not (settings.merge or also_merges)
        return cls(trained * (4 + moments), 2 * trained if is_adapter_alone else int(whole))


def require_room(folder: RunFolder, sizes: Sizes, settings: Settings, start: Position) -> None:
    """On rank 0. An old checkpoint goes only once a new one is whole, and the export comes beside the kept ones."""
    if (free := storage.free_bytes(folder.path)) is None:
        return
    replaced = [folder.checkpoints] if start.step else folder.entries()
    room = free + sum(storage.size_of(file) for entry in replaced for file in storage.files_under(entry))
    stored = len(list_checkpoints(folder.checkpoints)) if start.step else 0
    by_steps = math.ceil(start.steps / settings.save_every) - start.step // settings.save_every

    def needed(saves: float) -> float:
        kept = min(saves, settings.keep) * sizes.checkpoint
        return max(min(saves, settings.keep + 1) * sizes.checkpoint, kept + sizes.export)

    what = f"A checkpoint takes {show_bytes(sizes.checkpoint)}, and the export {show_bytes(sizes.export)}."
    if (least := needed(stored + by_steps * (start.step < start.steps))) > room:
        raise StorageError(
            f"The run needs {show_bytes(least)} in {folder.path}, which has room for {show_bytes(room)}. {what} Make "
            "room, use another --out, or give --keep 1."
        )
    if needed(math.inf) > room:
        log.warning(
            "%s has room for %s, which is too little if the run is long enough to save by time too. %s",
            *(folder.path, show_bytes(room), what),
        )


def saves_in_background(settings: Settings, folder: RunFolder, sizes: Sizes, world: World) -> bool:
    """A collective.

    An upload is slow, so by default training goes on during one, if every machine has room for that.
    """
    if settings.save_in_background is not None:
        return settings.save_in_background
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE", world.size))
    fits = sizes.checkpoint * ranks_here / world.size <= HOST_SHARE * host_memory()
    return storage.is_url(folder.path) and all(world.gather_objects(fits))
