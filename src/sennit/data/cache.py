"""The folder in which tokens are kept between runs, on a disk or in a store.

Each entry is a folder that is named after all that went into it. It counts only once it has its record, which is
written last and has a checksum. So a killed process leaves nothing that could be taken for whole.
"""

import hashlib
import json
import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_ASSETS_CACHE

from sennit.core import storage
from sennit.core.storage import Place
from sennit.core.storage.locks import one_at_a_time
from sennit.errors import StorageError

# Raise this whenever the same input would give other files.
VERSION = 5
RECORD = "record.json"
TOKENS = "tokens.bin"

Record = dict[str, Any]


class Damaged(Exception):
    """A file of an entry is not as it was written."""


def key_of(*inputs: Any) -> str:
    return hashlib.sha256(json.dumps([VERSION, *inputs], sort_keys=True).encode()).hexdigest()[:32]


class Cache:
    def __init__(self, folder: Place | None) -> None:
        self.folder = folder or Path(HF_ASSETS_CACHE, "sennit")

    def find(self, key: str) -> Record | None:
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            stored = json.loads((self.folder / key / RECORD).read_bytes())
            if stored["checksum"] == key_of(key, stored["record"]):
                return stored["record"]
        return None

    def get(self, key: str, write: Callable[[Path], Record], wait: bool = True) -> Record:
        """`write` fills a local folder, if there is no such entry.

        Any number of processes may call this at once. On a disk one does the work, and the others wait for it or,
        without `wait`, get `Taken`. In a store each may do it, which is safe since all write the same bytes.
        """
        if (found := self.find(key)) is not None:
            return found
        self.folder.mkdir(parents=True, exist_ok=True)
        with one_at_a_time(self.folder / f"{key}.lock", wait):
            if (found := self.find(key)) is not None:
                return found
            try:
                return self._write(key, write)
            except OSError:
                # Some shared disks lock only within a machine, so another one may have finished first.
                if (found := self.find(key)) is None:
                    raise
                return found

    def _write(self, key: str, write: Callable[[Path], Record]) -> Record:
        with self._draft(key) as draft:
            # Through JSON, so that the writer gets just what a later reader does.
            record = json.loads(json.dumps(write(draft)))
            (draft / RECORD).write_text(json.dumps({"record": record, "checksum": key_of(key, record)}))
            for file in storage.files_in(draft):
                storage.sync(file)
            storage.move_folder(draft, self.folder / key, RECORD)
        return record

    def forget(self, key: str) -> None:
        (self.folder / key / RECORD).unlink(missing_ok=True)

    @contextmanager
    def _draft(self, key: str) -> Iterator[Path]:
        if not isinstance(self.folder, Path):
            with tempfile.TemporaryDirectory(prefix="sennit-", ignore_cleanup_errors=True) as name:
                yield Path(name)
            return
        drafts = self.folder / f"{key}.partial"
        draft = drafts / socket.gethostname()
        storage.remove(self.folder / key)
        storage.remove(draft)
        draft.mkdir(parents=True)
        try:
            yield draft
        except BaseException:
            storage.remove(draft)
            with suppress(OSError):
                drafts.rmdir()
            raise
        # The entry is whole, so no other machine's draft is needed, nor what a killed process has left.
        storage.remove(drafts)

    @contextmanager
    def naming_failures(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            advice = "Make room, or give --cache-dir."
            raise StorageError(f"Cannot keep the tokens in {self.folder}: {error}. {advice}") from None
