"""The one place that knows a disk from an object store.

A `Place` is a `Path` or a `Remote`, and the two share their plain methods. The functions here do what must be done
differently. A disk can rename a folder at once, and a store cannot. But there an object appears whole or not at all. So
in a store one file marks a set of files as whole: it is written last, and removed first.
"""

import glob
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from sennit.core.progress import note_progress
from sennit.core.storage.remote import BUFFER_BYTES, Remote
from sennit.errors import OptionError

Place = Path | Remote
Item = TypeVar("Item")
Result = TypeVar("Result")
# A `Path` has made one slash of the two. One letter before the colon is a Windows drive.
URL = re.compile(r"([a-z][a-z0-9+.-]+)(::[a-z0-9+.:-]*)?:(/+|$)(.*)", re.IGNORECASE | re.DOTALL)
PARALLEL_REQUESTS = 8


def place(name: "str | os.PathLike[str] | Place") -> Place:
    """What a user has given as a path."""
    if isinstance(name, Remote):
        return name
    if not (found := URL.match(os.fspath(name))):
        return Path(name)
    protocol = found[1].lower()
    rest = found[4].rstrip("/")
    if protocol == "file":
        return Path("/", rest)
    # The URL goes into logs and into options.toml. This error does not repeat it. A key may have slashes.
    has_secret = re.match(r"[^/]*:.*@|.*\?.*=", rest)
    # On the web, a lone name before the @ is usually a token. For Azure or SFTP it is a container or a user.
    has_token = protocol in ("http", "https") and "@" in rest.partition("/")[0]
    if has_secret or has_token:
        raise OptionError(
            f"The {protocol}:// URL has a password or a query in it. Give the plain URL, and the credentials in the "
            "way of the store's own library, such as its environment variables."
        )
    if found[2] or not rest:
        raise OptionError(f"{os.fspath(name)} must be one plain URL, such as s3://bucket/folder.")
    import fsspec

    try:
        fsspec.get_filesystem_class(protocol)
    except (ValueError, ImportError) as error:
        raise OptionError(f"Cannot use a {protocol}:// URL: {str(error).rstrip('.')}.") from None
    return Remote(f"{protocol}://{rest}")


def is_url(name: Any) -> bool:
    return isinstance(name, Remote) or (isinstance(name, str | os.PathLike) and bool(URL.match(os.fspath(name))))


def local_path(name: str | os.PathLike[str]) -> Path:
    """For the few paths that cannot be in a store. A URL would make a local folder with a name such as `s3:`."""
    if isinstance(found := place(name), Remote):
        raise OptionError(f"{found} is a URL, and this must be a local path. Use a local one, or mount the bucket.")
    return found


def can_rename(where: Place) -> bool:
    return isinstance(where, Path)


def exists(where: Place) -> bool:
    """A link to nothing exists too."""
    return os.path.lexists(where) if isinstance(where, Path) else where.exists()


def is_within(inner: Place, outer: Place) -> bool:
    return outer.resolve() in (inner.resolve(), *inner.resolve().parents)


def name_within(file: Place, folder: Place) -> str:
    return file.relative_to(folder).as_posix()  # type: ignore[arg-type]


def size_of(file: Place) -> int:
    return file.stat().st_size if isinstance(file, Path) else file.size


def stamp_of(file: Place) -> list[Any]:
    """It changes whenever the file does, and takes no reading of it."""
    if isinstance(file, Remote):
        return [file.url, file.size, file.version]
    status = file.stat()
    return [str(file.resolve()), status.st_size, status.st_mtime_ns]


def files_under(folder: Place) -> list[Place]:
    """In a fixed order. There are none if it does not exist."""
    if isinstance(folder, Remote):
        return [*folder.files()]
    return sorted(path for path in folder.rglob("*") if not path.is_dir())


def files_in(folder: Place) -> list[Place]:
    """Not those of its subfolders."""
    if isinstance(folder, Remote):
        return [file for file in folder.files() if file.parent == folder]
    return sorted(path for path in folder.glob("*") if not path.is_dir())


def files_matching(pattern: Place) -> list[Place]:
    if isinstance(pattern, Remote):
        return [*pattern.files(pattern=True)]
    return sorted(path for path in map(Path, glob.glob(str(pattern), recursive=True)) if not path.is_dir())


def read_range(file: Place, start: int, stop: int) -> bytes:
    """It is shorter where the file ends before `stop`."""
    if isinstance(file, Remote):
        return file.read_range(start, stop)
    with file.open("rb", buffering=0) as stream:
        return os.pread(stream.fileno(), stop - start, start)


def read_range_into(file: Place, start: int, buffer: memoryview) -> int:
    """The number of bytes that there were."""
    if isinstance(file, Remote):
        content = file.read_range(start, start + len(buffer))
        buffer[: len(content)] = content
        return len(content)
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.readinto(buffer)


def write_durably(file: Place, content: bytes) -> None:
    file.write_bytes(content)
    sync(file)


def sync(where: Place) -> None:
    """So that a power cut does not lose it. A store has seen to that before it answers."""
    if isinstance(where, Path):
        descriptor = os.open(where, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def copy_file(source: Place, target: Place) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as reading, target.open("wb") as writing:
        while block := reading.read(BUFFER_BYTES):
            writing.write(block)
            note_progress()


def move_file(source: Place, target: Place) -> None:
    """The target appears whole, in place of any earlier one."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(source, Path) and isinstance(target, Path):
        source.replace(target)
    elif isinstance(source, Remote) and isinstance(target, Remote):
        source.copy_to(target)
        source.unlink()
    else:
        copy_file(source, target)
        source.unlink()
    note_progress()


def move_folder(source: Place, target: Place, mark: str) -> None:
    """`target` does not exist. `mark` is the name of the file that says that the folder is whole."""
    if isinstance(source, Path) and isinstance(target, Path):
        source.rename(target)
        return
    files = files_under(source)
    others = [file for file in files if file != source / mark]
    side_by_side(lambda file: move_file(file, target / name_within(file, source)), others)
    if source / mark in files:
        move_file(source / mark, target / mark)
    remove(source)


def remove(where: Place, marks: Collection[str] = ()) -> None:
    """A file or a folder, if it exists. Files with the names of `marks` go first."""
    if isinstance(where, Path) and (where.is_symlink() or not where.is_dir()):
        where.unlink(missing_ok=True)
    elif isinstance(where, Path):
        shutil.rmtree(where, ignore_errors=True)
    else:
        files = where.files()
        if not files and where.is_file():
            files = [where]
        for is_mark in (True, False):
            side_by_side(lambda file: file.unlink(missing_ok=True), [f for f in files if (f.name in marks) == is_mark])


def side_by_side(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """For requests to a store, each of which mostly waits."""
    with ThreadPoolExecutor(PARALLEL_REQUESTS) as threads:
        return list(threads.map(function, items))


@contextmanager
def local_folder_for(folder: Place) -> Iterator[Path]:
    """For a library that writes only to a disk. In a store, the files go up when the body has ended."""
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="sennit-") as name:
        yield Path(name)
        side_by_side(lambda file: copy_file(file, folder / file.relative_to(Path(name))), files_under(Path(name)))


def free_bytes(where: Place) -> int | None:
    """None for a store, which does not say."""
    if isinstance(where, Remote):
        return None
    return shutil.disk_usage(next(path for path in (where, *where.absolute().parents) if path.exists())).free
