"""Prepares a source shard by shard, and keeps what is finished.

Each shard is tokenized (`tokenizing.py`) and then packed (`sequences.py`), and each result is an entry of the cache.
A manifest then lists the shards with the corpus's figures. A later start finds it, and reads nothing else.
"""

import hashlib
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from sennit.core import storage
from sennit.data.cache import TOKENS, Cache, Damaged, Record, key_of
from sennit.data.corpus import Corpus, PackedShard
from sennit.data.facts import facts_of
from sennit.data.lengths import choose_length
from sennit.data.opening import Dataset
from sennit.data.options import DataOptions
from sennit.data.order import held_out_count, shuffled
from sennit.data.sequences import BOUNDS, INDEX, pack
from sennit.data.target import Target
from sennit.data.tokenizing import Tokenized, read_tokenized, tokenize
from sennit.data.workers import Team
from sennit.errors import StorageError

Result = TypeVar("Result")


def cached_corpus(data: Dataset, target: Target, options: DataOptions, team: Team) -> Corpus:
    """Any number of processes may call this at once, and they share the work."""
    cache = Cache(options.cache)
    if target.processor:
        storage.local_path(str(cache.folder))
    if target.processor or not target.is_sharded:
        data = data.as_one_shard()
    with cache.naming_failures():
        for _ in range(2):
            preparation = _Preparation(data, target, options, cache)
            corpus = Corpus(cache, preparation.key, preparation.manifest(team.for_task(preparation.key)), data.name)
            if corpus.check_at_start():
                return corpus
    raise StorageError(f"The tokens in {cache.folder} change as they are written. Give another --cache-dir.")


class _Preparation:
    def __init__(self, data: Dataset, target: Target, options: DataOptions, cache: Cache) -> None:
        self._data = data
        self._target = target
        self._options = options
        self._cache = cache
        # A teacher learns from the same tokens as plain tuning does.
        objective = "sft" if options.objective == "distill" else options.objective
        reading = replace(options, cache_dir=None, chat_template=None, eval_data=None, mix=(), held_out=0, packing=True)
        # The same rows in another folder name other images.
        images = [target.processor.identity(), os.path.abspath(data.name)] if target.processor else []
        tokenizer = key_of(target.tokenizer_identity(), repr(replace(reading, objective=objective)), images)
        self._keys = [key_of(tokenizer, shard.contents) for shard in data.shards]
        self.key = key_of(self._keys, target.packing_identity(), float(options.held_out), options.packing)
        self._first_rows = [0]
        """Each shard's, and then the number of rows."""
        self._held_out = 0

    def manifest(self, team: Team) -> Record:
        if (found := self._cache.find(self.key)) is not None:
            return found
        shards = self._data.shards
        tokenized = team.each_shard(self._tokenize, len(shards), "Tokenized")
        self._first_rows = [0, *itertools.accumulate(record["examples"] for record in tokenized)]
        # Of text files, the last sequences are held out instead.
        if self._first_rows[-1] and not any(record["seen"].get("files") for record in tokenized):
            self._held_out = held_out_count(self._options.held_out, self._first_rows[-1], "rows", self._data.name)
        seq_len = self._target.seq_len or self._target.fills_to or self._choose_length()
        packed = team.each_shard(partial(self._pack, seq_len), len(shards), "Packed")
        facts = facts_of(tokenized, packed, seq_len, self._held_out, self._data, self._target, self._options)
        lines = [
            PackedShard(
                shard.name, key, each["key"], each["has_own_tokens"], each["sequences"], each["held_out_sequences"]
            )
            for shard, key, each in zip(shards, self._keys, packed, strict=True)
        ]
        digests = {name: value for name, value in packed[0]["digests"].items() if name != BOUNDS}
        manifest = {"facts": facts, "fingerprint": _fingerprint(packed, facts), "shards": lines, "digests": digests}
        return self._cache.get(self.key, lambda _: manifest)

    def _tokenize(self, number: int, wait: bool = True) -> Record:
        write = partial(tokenize, shard=self._data.shards[number], target=self._target, options=self._options)
        return self._cache.get(self._keys[number], write, wait)

    def _documents(self, number: int, are_held_out: bool) -> Iterator[Tokenized]:
        if are_held_out and not self._held_out:
            return
        for document in read_tokenized(self._cache.folder / self._keys[number], self._tokenize(number)):
            if self._is_held_out(self._first_rows[number] + document.row) == are_held_out:
                yield document

    def _is_held_out(self, row: int) -> bool:
        """The run's seed has no say, so that runs with different seeds are measured on the same rows."""
        return self._held_out > 0 and shuffled(row, self._first_rows[-1], "held out") < self._held_out

    def _mending(self, number: int, use: Callable[[], Result]) -> Result:
        """Tokenizes the shard again if `use` finds its tokens damaged."""
        for _ in range(2):
            try:
                return use()
            except Damaged:
                self._cache.forget(self._keys[number])
        raise OSError(f"those of {self._data.shards[number].name} do not read back as they were written")

    def _choose_length(self) -> int:
        def sizes(number: int) -> list[tuple[int, bool]]:
            return [(len(each.tokens), each.runs_on) for each in self._documents(number, False)]

        shards = (self._mending(number, partial(sizes, number)) for number in range(len(self._keys)))
        return choose_length(itertools.chain.from_iterable(shards), self._target.context)

    def _pack(self, seq_len: int, number: int, wait: bool) -> Record:
        def write(folder: Path) -> Record:
            record = pack(folder, partial(self._documents, number), seq_len, self._target, self._options)
            has_own_tokens = record["digests"][TOKENS] != self._tokenize(number)["digests"][TOKENS]
            if not has_own_tokens:
                (folder / TOKENS).unlink()
            return record | {"key": key, "has_own_tokens": has_own_tokens}

        held_out = [self._held_out, self._first_rows[number], self._first_rows[-1]] if self._held_out else 0
        key = key_of(self._keys[number], seq_len, self._target.packing_identity(), self._options.packing, held_out)
        if (found := self._cache.find(key)) is not None and not self._has_files(number, found):
            self._cache.forget(key)
        return self._mending(number, lambda: self._cache.get(key, write, wait))

    def _has_files(self, number: int, packed: Record) -> bool:
        """A purge of old files may have left only the records, and each shard would then stop a run in its turn."""
        entry = self._cache.folder / packed["key"]
        tokens = (entry if packed["has_own_tokens"] else self._cache.folder / self._keys[number]) / TOKENS
        return tokens.is_file() and (entry / INDEX).is_file()


def _fingerprint(packed: list[Record], facts: Record) -> str:
    """Stored runs hold it, so it must not change."""
    parts = [record["digests"][name] for record in packed for name in (TOKENS, BOUNDS)]
    parts += [facts["sequences"], facts["restarts_positions"]]
    # Not the index of the images, which has paths. The same images in another folder are the same data.
    parts += [facts["images_digest"]] if "images" in facts else []
    return hashlib.sha256(" ".join(map(str, parts)).encode()).hexdigest()
