"""Prepares a source's tokens once, and keeps them."""

import hashlib
import itertools
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub.constants import HF_ASSETS_CACHE

from sennit.data.columns import Chat, Text
from sennit.data.corpus import BOUNDS, RECORD, TOKENS, Corpus, shuffled
from sennit.data.options import DataOptions
from sennit.data.packing import Packer
from sennit.data.readers import read_file, read_rows
from sennit.data.sources import find_files, format_of
from sennit.data.tokens import Encoder
from sennit.errors import DataError, StorageError

# Raise this whenever the same input would give other files.
VERSION = 1


@dataclass(frozen=True)
class Dataset:
    name: str
    contents: Any
    """Changes whenever the data does."""
    read: Callable[[Counter[str]], Iterator[Text | Chat]]
    has_rows: bool = True


def prepare(
    source: str,
    tokenizer: Any,
    options: DataOptions,
    *,
    seq_len: int,
    seed: int,
    vocabulary: int,
    separates_documents: bool,
) -> Corpus:
    """Any number of processes may call this at once. One does the work, and the others wait for it."""
    files = find_files(source, options.split)
    data = _local(source, files, options) if files else _from_hub(source, options)
    settings = [VERSION, repr(replace(options, cache_dir=None)), seq_len, vocabulary, separates_documents]
    key = json.dumps([data.contents, _identity(tokenizer), settings], sort_keys=True)
    cache = Path(options.cache_dir or Path(HF_ASSETS_CACHE, "sennit")).expanduser()
    folder = cache / hashlib.sha256(key.encode()).hexdigest()[:32]
    draft = folder.with_suffix(".partial")
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            try:
                return Corpus(folder, data.name, seed)
            except (FileNotFoundError, ValueError):  # Not there yet, or cut short.
                for stale in (folder, draft):
                    shutil.rmtree(stale, ignore_errors=True)
            draft.mkdir()
            try:
                _write(draft, data, Encoder(tokenizer, vocabulary), options, seq_len, separates_documents)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            return Corpus(folder, data.name, seed)
    except OSError as error:
        raise StorageError(f"Cannot keep the tokens in {cache}: {error}. Make room, or give --cache-dir.") from None


def _local(source: str, files: list[Path], options: DataOptions) -> Dataset:
    def read(notes: Counter[str]) -> Iterator[Text | Chat]:
        return itertools.chain.from_iterable(read_file(file, options, notes) for file in files)

    contents = [(file.suffixes[-2:], _digest(file)) for file in files]
    name = str(files[0]) if len(files) == 1 else f"{source} ({len(files)} files)"
    return Dataset(name, contents, read, has_rows=format_of(files[0]) != "text")


def _from_hub(name: str, options: DataOptions) -> Dataset:
    import datasets

    try:
        dataset = datasets.load_dataset(name, options.data_config, split=options.split)
    except Exception as error:  # The Hub, the network and each format have exception types of their own.
        raise DataError(
            f"There is no file {name}, and the Hub's dataset of that name cannot be loaded: {str(error)[:400]} "
            "Check the name, --split and --data-config."
        ) from None

    def read(notes: Counter[str]) -> Iterator[Text | Chat]:
        return read_rows(((f"{name}, row {number}", row) for number, row in enumerate(dataset, 1)), options, notes)

    return Dataset(name, dataset._fingerprint, read)


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _identity(tokenizer: Any) -> list[Any]:
    # This call also resets the padding and truncation that a backend keeps from the call before.
    sample = tokenizer("A sample.")["input_ids"]
    rules = tokenizer.backend_tokenizer.to_str() if getattr(tokenizer, "is_fast", False) else tokenizer.get_vocab()
    return [sample, rules, tokenizer.chat_template, tokenizer.special_tokens_map]


def _held_out_count(held_out: float, count: int, unit: str, name: str) -> int:
    wanted = int(held_out) if held_out >= 1 or not held_out else max(1, round(held_out * count))
    if wanted >= count:
        raise DataError(f"held_out={held_out:g} leaves none of the {count} {unit} of {name} to train on. Lower it.")
    return wanted


def _write(folder: Path, data: Dataset, encoder: Encoder, options: DataOptions, seq_len: int, separates: bool) -> None:
    # Reading is quick beside tokenizing, so a bad last row is reported before the long part starts.
    notes: Counter[str] = Counter()
    rows = sum(isinstance(example, Chat) or example.starts for example in data.read(notes))
    if not rows:
        raise DataError(f"The data in {data.name} is empty.{_listed(notes)} Give data that has text to train on.")
    held_out = _held_out_count(options.held_out, rows, "rows", data.name) if data.has_rows else 0

    def part(is_held_out: bool) -> Iterator[Text | Chat]:
        for place, example in enumerate(data.read(Counter())):
            # The run's seed has no say, so that runs with different seeds are measured on the same rows.
            if (held_out > 0 and shuffled(place, rows, "held out") < held_out) == is_held_out:
                yield example

    with (folder / TOKENS).open("wb") as tokens, (folder / BOUNDS).open("wb") as bounds:
        packer = Packer(tokens, bounds, encoder, seq_len, options.packing, separates)
        packer.add_all(part(False))
        sequences, learned = packer.sequences, packer.learned
        if held_out:
            packer.add_all(part(True))
        for file in (tokens, bounds):
            file.flush()
            os.fsync(file.fileno())
    left_out = _listed(notes + packer.notes)
    if not learned or (held_out and packer.learned == learned):
        which = "held-out rows" if learned else "rows"
        raise DataError(f"The {which} of {data.name} have nothing to learn.{left_out} Check them, and --seq-len.")
    if not data.has_rows:
        held_out = _held_out_count(options.held_out, sequences, "sequences", data.name)
        sequences -= held_out
    restarts_positions = packer.shares_sequences and separates
    summary = (
        f"{rows:,} {'row' if data.has_rows else 'document'}{'s' * (rows > 1)}, {packer.tokens:,} tokens "
        f"({packer.learned:,} with a loss), {sequences:,} sequences of up to {seq_len} tokens in an epoch."
        + (f" Held out: {held_out:,} {'rows' if data.has_rows else 'sequences'}." if held_out else "")
        + f"{left_out or ' Nothing was cut or skipped.'} {_separation(packer.shares_sequences, separates)}"
    )
    contents = f"{_digest(folder / TOKENS)} {_digest(folder / BOUNDS)} {sequences} {restarts_positions}"
    record = {"summary": summary, "fingerprint": hashlib.sha256(contents.encode()).hexdigest()}
    sizes = {"tokens": packer.tokens, "sequences": sequences, "all_sequences": packer.sequences}
    (folder / RECORD).write_text(json.dumps(record | sizes | {"restarts_positions": restarts_positions}))


def _listed(notes: Counter[str]) -> str:
    return "".join(f" {what.capitalize()}: {count:,}." for what, count in notes.items() if count)


def _separation(shares_sequences: bool, separates: bool) -> str:
    if not shares_sequences:
        return "No two documents share a sequence" + ("." if separates else ": this model cannot keep them apart.")
    if separates:
        return "Packed documents are kept apart."
    return "This model cannot keep packed documents apart, so each sees those before it. --no-packing prevents that."
