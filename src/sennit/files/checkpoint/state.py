"""Writes a whole checkpoint, and finds the newest that is still whole."""

import io
import logging
import pickle
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from sennit.core import storage
from sennit.core.storage import Place
from sennit.core.world import World
from sennit.errors import OptionError, StorageError
from sennit.files.checkpoint import folder as folders
from sennit.files.checkpoint.tensors import Part, write_parts

log = logging.getLogger("sennit")
STATE = "state.pt"


def encode(state: Mapping[str, Any]) -> bytes:
    """Refuses now what could not be loaded later without running code."""
    content = io.BytesIO()
    try:
        torch.save(state, content)
        torch.load(io.BytesIO(content.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError):
        raise OptionError(
            "A checkpoint holds only numbers, text, tensors, and lists and dicts of them, so that loading it runs no "
            "code. Take other objects out of extra, and out of the optimizer's state."
        ) from None
    return content.getvalue()


def write_checkpoint(
    path: Place,
    parts: Mapping[str, Part],
    state: bytes,
    format: int,
    keep: int | None,
    world: World,
    require_lock: Callable[[], None],
) -> None:
    """A collective on `world.control`, after `folder.start` has given `path`.

    An upload is long enough for another run to take the folder over. `require_lock` then raises a `StorageError`, and
    nothing is committed or removed.
    """
    draft = folders.draft_of(path)
    try:
        files = write_parts(draft, parts, world.control)
        with world.together():
            if world.rank == 0:
                storage.write_durably(draft / STATE, state)
                files[STATE] = [len(state), zlib.crc32(state)]
        files = world.gather_dicts(files)
        with world.together():
            if world.rank == 0:
                require_lock()
                folders.commit(path, files, format)
    except StorageError as error:
        if world.rank == 0:
            # If the store is away, the next save clears this up.
            with suppress(OSError, StorageError):
                require_lock()
                folders.discard(path)
        raise StorageError(f"{error} Earlier checkpoints are untouched.") from None
    if keep:
        _keep_newest(path, keep, world)


def _keep_newest(just_written: Place, keep: int, world: World) -> None:
    """Only whole checkpoints count, or a damaged one would push out the one that a run has to fall back on."""
    older = [
        path for path in _listed(just_written.parent, world) if folders.serial(path) < folders.serial(just_written)
    ]
    # A store keeps checksums of its own, and reading a checkpoint back would double the traffic of a save.
    only_sizes = storage.is_url(just_written)
    kept = 1
    while kept < keep:
        if len(older) <= keep - kept:
            return
        with suppress(StorageError):  # A checkpoint of a newer format does not count either.
            if _find_damage(older.pop(0), world, only_sizes) is None:
                kept += 1
    with world.together():
        if world.rank == 0:
            for path in older:
                folders.remove(path)


def _listed(folder: Place, world: World) -> list[Place]:
    """As rank 0 sees it."""
    with world.together():
        checkpoints = folders.list_checkpoints(folder) if world.rank == 0 else []
    return world.from_first(checkpoints)


def _find_damage(path: Place, world: World, only_sizes: bool = False) -> str | None:
    with world.together():
        mine = folders.find_damage(path, world.rank, world.size, only_sizes)
    return next(filter(None, world.gather_objects(mine)), None)


def newest_state(folder: Place, world: World) -> tuple[Place, dict[str, Any]]:
    """All ranks check the files together before any reads one, so a damaged checkpoint changes nothing."""
    problems = []
    for path in _listed(folder, world):
        if damage := _find_damage(path, world):
            problems.append(f"{path} is damaged ({damage}).")
            continue
        for problem in problems if world.rank == 0 else ():
            log.warning("%s The older %s is used.", problem, path.name)
        with world.together():
            try:
                state = torch.load(io.BytesIO((path / STATE).read_bytes()), map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:
                raise StorageError(f"{path / STATE} holds more than plain values, and was not loaded.") from None
        return path, state
    raise StorageError(" ".join([f"{folder} has no usable checkpoint.", *problems, "Give a folder that was saved to."]))
