"""One source's prepared sequences. Opening it takes only its manifest, and a sequence is checked when it is read."""

import functools
import itertools
from bisect import bisect_right
from pathlib import Path
from typing import NamedTuple

import numpy as np

from sennit.core.storage import Place
from sennit.data.cache import TOKENS, Cache, Damaged, Record
from sennit.data.images import ImageIndex
from sennit.data.sequences import INDEX, read_sequence
from sennit.data.shards import digest
from sennit.errors import DataError

CHECKED_TOKENS = 2**24
"""A corpus up to this size is checked whole at the start, since that costs no time."""
KEPT_TOKENS = 2**22
"""The sequences that were read last stay in memory, up to this many tokens. Nothing from a store is kept on disk."""


class PackedShard(NamedTuple):
    """A line of the manifest."""

    name: str
    tokenized: str
    packed: str
    """The keys of its two entries in the cache."""
    has_own_tokens: bool
    sequences: int
    held_out: int


class Corpus:
    def __init__(self, cache: Cache, key: str, manifest: Record, name: str) -> None:
        self._cache = cache
        self._key = key
        self._digests = manifest["digests"]
        self._shards = [PackedShard(*each) for each in manifest["shards"]]
        counts = [*(shard.sequences for shard in self._shards), *(shard.held_out for shard in self._shards)]
        self._starts = [0, *itertools.accumulate(counts)]
        self._images: ImageIndex | None = None
        self.name = name
        self.facts = manifest["facts"]
        self.fingerprint = manifest["fingerprint"]
        """Equal for the same tokens in the same sequences."""
        self.sequences: int = self.facts["sequences"]
        """In one epoch. The held-out ones are numbered after these."""
        self.held_out = range(self.sequences, self._starts[-1])
        self.is_large = len(self._shards) > 1 or not isinstance(cache.folder, Path)
        """Whether reading takes long enough that each rank should read only its own sequences."""
        self.sequence = functools.lru_cache(max(1, KEPT_TOKENS // self.facts["longest_sequence"]))(self._read)

    def check_at_start(self) -> bool:
        """Whether all that is cheap to check is whole. If not, the cache has forgotten it."""
        shard = self._shards[0]
        entry = self._cache.folder / shard.packed
        try:
            if "images" in self.facts or (not self.is_large and self.facts["tokens"] <= CHECKED_TOKENS):
                for name, expected in self._digests.items():
                    if digest(self._tokens_of(shard) if name == TOKENS else entry / name) != expected:
                        raise Damaged
            if "images" in self.facts:
                self._images = ImageIndex(Path(str(entry)), self.held_out.stop)
        except (Damaged, FileNotFoundError, ValueError):
            self._forget(shard)
            return False
        return True

    def images(self, number: int) -> list[tuple[Path, str]]:
        return self._images.of(number) if self._images else []

    def _read(self, number: int) -> np.ndarray:
        # The numbers go through all shards' sequences that train, and then once more through their held-out ones.
        stretch = bisect_right(self._starts, number) - 1
        shard = self._shards[stretch % len(self._shards)]
        within = number - self._starts[stretch]
        if stretch >= len(self._shards):
            within += shard.sequences
        try:
            return read_sequence(self._cache.folder / shard.packed / INDEX, self._tokens_of(shard), within)
        except Damaged:
            self._forget(shard)
            raise DataError(
                f"The tokens of {shard.name} in {self._cache.folder / shard.packed} are damaged or gone. "
                "The same command makes that shard again, and resumes the run."
            ) from None

    def _tokens_of(self, shard: PackedShard) -> Place:
        return self._cache.folder / (shard.packed if shard.has_own_tokens else shard.tokenized) / TOKENS

    def _forget(self, shard: PackedShard) -> None:
        """The first stage's entry is checked as it is packed again."""
        self._cache.forget(shard.packed)
        self._cache.forget(self._key)
