"""Cuts a source's files into shards, which are tokenized and packed one by one.

The cut takes only the files' sizes, so a start reads none of a large corpus. A piece is a share of a file. Its reader
moves both ends to the next place where a row or a word starts, so that the pieces meet exactly.
"""

import codecs
import hashlib
import io
import re
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

from sennit.core import storage
from sennit.core.storage import Place
from sennit.data.options import DataOptions
from sennit.data.sources import COMPRESSIONS, format_of

SHARD_BYTES = 2**26
"""A run's sequences follow from it, so stored runs need it to stay as it is."""
SEARCHED_BYTES = 2**20
CUTS = {"json": re.compile(rb"}\r?\n(?={)"), "text": re.compile(rb"[!-~](?= [!-~])")}
"""A piece may start where one of these ends."""
LONGEST_CUT = 4


class Piece(NamedTuple):
    file: Place
    part: int = 0
    parts: int = 1

    def share_of(self, total: int) -> range:
        return share_of(total, self.part, self.parts)


def share_of(total: int, part: int, parts: int) -> range:
    return range(total * part // parts, total * (part + 1) // parts)


def digest(file: Place) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()  # type: ignore[call-overload]


def parts_for(size: int) -> int:
    return max(1, -(-size // SHARD_BYTES))


def cut_files(files: Sequence[Place], options: DataOptions) -> list[list[Piece]]:
    """Small files share a shard. A table or a compressed file can be read only from its start, so it stays whole."""
    is_utf8 = codecs.lookup(options.encoding).name == "utf-8"
    shards: list[list[Piece]] = []
    room = 0
    for file in files:
        size = storage.size_of(file)
        kind = format_of(file)
        has_lines = kind == "csv" or (kind == "text" and (options.named_columns or options.reads_prompts))
        can_cut = file.suffix.lower() not in COMPRESSIONS and not has_lines and (is_utf8 or kind not in CUTS)
        parts = parts_for(size) if can_cut else 1
        for part in range(parts):
            if size > room or not shards:
                shards.append([])
                room = SHARD_BYTES
            shards[-1].append(Piece(file, part, parts))
            room = max(0, room - size)
    return shards


def bytes_of(piece: Piece) -> range:
    """Of a file of JSON or text. It is empty if nothing starts in the piece's share."""
    size = storage.size_of(piece.file)
    share = piece.share_of(size)
    start = _next_cut(piece.file, share) if piece.part else 0
    if start == share.stop:
        return range(0)
    return range(start, _next_cut(piece.file, range(share.stop, size)))


def _next_cut(file: Place, within: range) -> int:
    """The first in `within`, or else its end."""
    for start in within[::SEARCHED_BYTES]:
        offset = max(0, start - LONGEST_CUT)
        block = storage.read_range(file, offset, start + SEARCHED_BYTES + LONGEST_CUT)
        cuts: Iterator[int] = (offset + found.end() for found in CUTS[format_of(file)].finditer(block))
        if (cut := next((cut for cut in cuts if cut >= start), None)) is not None:
            return min(cut, within.stop)
    return within.stop


def open_range(file: Place, span: range) -> IO[bytes]:
    return io.BufferedReader(_Range(file, span), 2**22)


class _Range(io.RawIOBase):
    def __init__(self, file: Place, span: range) -> None:
        self._file = file
        self._left = span

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count = storage.read_range_into(self._file, self._left.start, memoryview(buffer)[: len(self._left)])
        self._left = self._left[count:]
        return count
