"""A folder of checkpoints, in which any that can be seen was whole.

On a disk, one is written under a hidden name and then renamed. In a store it is written in its place, and cannot be
seen until its manifest is there, which comes last and goes first.
"""

import json
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from sennit.core import storage
from sennit.core.progress import note_progress
from sennit.core.storage import Place
from sennit.errors import StorageError

FORMATS = (1, 2)
"""Format 2 may have quantized weights, or only a frozen one's fingerprint. One that has neither is written as 1."""
MANIFEST = "manifest.json"
NAME = re.compile(r"(\d+)-step-\d+")
UNFINISHED = ".unfinished"


def list_checkpoints(folder: str | os.PathLike[str] | Place) -> list[Place]:
    """Newest first. `folder` may be a checkpoint itself."""
    folder = storage.place(folder)
    if (folder / MANIFEST).exists() and (folder / ".metadata").exists():
        return [folder]
    whole = [path for path, is_whole in _entries(folder).items() if is_whole]
    return sorted(whole, key=serial, reverse=True)


def _entries(folder: Place) -> dict[Place, bool]:
    """Those with a checkpoint's name, and whether each was finished."""
    if isinstance(folder, Path):
        return {path: True for path in folder.glob("*") if NAME.fullmatch(path.name)}
    files = [file for file in storage.files_under(folder) if file.parent.parent == folder]
    finished = {file.parent for file in files if file.name == MANIFEST}
    return {file.parent: file.parent in finished for file in files if NAME.fullmatch(file.parent.name)}


def serial(path: Place) -> int:
    return int(path.name.partition("-")[0])


def draft_of(path: Place) -> Place:
    return path.parent / UNFINISHED if storage.can_rename(path) else path


def start(folder: Place, step: int) -> Place:
    """Makes the draft, and returns the path that it will get. Serial numbers order saves, whatever their steps."""
    if list_checkpoints(folder) == [folder]:
        raise StorageError(f"{folder} is a checkpoint. Save to the folder that holds it, or to a new one.")
    entries = _entries(folder)
    path = folder / f"{max(map(serial, entries), default=0) + 1:06}-step-{step}"
    for unfinished in (draft_of(path), *(entry for entry, is_whole in entries.items() if not is_whole)):
        storage.remove(unfinished)
    draft_of(path).mkdir(parents=True)
    return path


def commit(path: Place, files: Mapping[str, list[int]], format: int) -> None:
    """`files` has each file's size and checksum, as the rank that wrote it saw them."""
    draft = draft_of(path)
    # By name, because a shared disk's listing may lag.
    present = storage.side_by_side(lambda name: (draft / name).is_file(), files)
    if lost := [name for name, is_there in zip(files, present, strict=True) if not is_there]:
        raise StorageError(f"Rank 0 cannot see {draft / lost[0]}. Save to a folder that all machines share.")
    manifest = {"format": format, "files": files}
    storage.write_durably(draft / MANIFEST, json.dumps(manifest | {"checksum": _checksum(manifest)}, indent=1).encode())
    if isinstance(draft, Path) and isinstance(path, Path):
        storage.sync(draft)
        draft.rename(path)
        storage.sync(path.parent)


def remove(path: Place) -> None:
    """A half-deleted checkpoint is never seen."""
    if isinstance(path, Path):
        for file in path.rename(path.parent / UNFINISHED).glob("*.distcp"):
            file.unlink()
            note_progress()
    discard(path)


def discard(path: Place) -> None:
    """What there is of the draft for `path`."""
    storage.remove(draft_of(path), marks=[MANIFEST])


def describe(files: Iterable[Place]) -> dict[str, list[int]]:
    """Each file's size and checksum."""
    found = {}
    for path in files:
        size = checksum = 0
        with path.open("rb") as file:
            while block := file.read(1 << 23):
                size += len(block)
                checksum = zlib.crc32(block, checksum)
                note_progress()
        found[path.name] = [size, checksum]
    return found


def find_damage(path: Place, rank: int, ranks: int, only_sizes: bool = False) -> str | None:
    """Checks this rank's share of the files."""
    try:
        manifest = json.loads((path / MANIFEST).read_bytes())
        if manifest["format"] not in FORMATS:
            # A damaged digit looks like a later format, but then the manifest's own checksum is wrong.
            if manifest.get("checksum") != _checksum(manifest):
                return f"{MANIFEST} has changed"
            raise StorageError(
                f"{path} has format {manifest['format']}, and this Sennit reads up to {FORMATS[-1]}. Upgrade Sennit."
            )
        for name, (size, checksum) in sorted(manifest["files"].items())[rank::ranks]:
            file = path / Path(name).name
            if (found := storage.size_of(file)) != size:
                return f"{name} has {found} bytes, not {size}"
            if not only_sizes and describe([file])[file.name][1] != checksum:
                return f"{name} has changed"
    except OSError as error:
        if storage.is_url(path) and not isinstance(error, FileNotFoundError):
            # A store that is away says nothing about the checkpoint, and an older one must not take its place.
            raise
        return f"{Path(error.filename or '').name}: {error.strerror}"
    except (ValueError, KeyError, TypeError, AttributeError, IndexError):
        return f"{MANIFEST} cannot be read"
    return None


def _checksum(manifest: Mapping[str, Any]) -> int:
    """Every later format must keep this rule, so that this version can tell it from damage."""
    return zlib.crc32(json.dumps({k: v for k, v in manifest.items() if k != "checksum"}, sort_keys=True).encode())
