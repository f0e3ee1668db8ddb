"""Opens a source of data: files, a folder from `save_to_disk`, or a data set on the Hub."""

import itertools
import mimetypes
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from sennit.core import storage
from sennit.core.storage import Place
from sennit.data.cache import key_of
from sennit.data.columns import Chat, Example
from sennit.data.notes import Notes
from sennit.data.options import DataOptions
from sennit.data.readers import arrow_rows, read_piece, read_rows
from sennit.data.shards import Piece, cut_files, digest, parts_for, share_of
from sennit.data.sources import VALIDATION, MissingSplit, find_files, format_of, is_saved_dataset, place_of
from sennit.errors import DataError

MOST_NAMED = 10


class Shard(NamedTuple):
    name: str
    contents: Any
    """Changes whenever its data does."""
    read: Callable[[Notes], Iterator[Example]]


@dataclass(frozen=True)
class Dataset:
    name: str
    shards: list[Shard]
    left_out: str = ""
    """A sentence that names the source's files or splits that are not read."""
    validation: "Callable[[], Dataset] | None" = None
    validation_name: str = ""

    def read(self, notes: Notes) -> Iterator[Example]:
        return itertools.chain.from_iterable(shard.read(notes) for shard in self.shards)

    def as_one_shard(self) -> "Dataset":
        if len(self.shards) == 1:
            return self
        return replace(self, shards=[Shard(self.name, [shard.contents for shard in self.shards], self.read)])


def open_dataset(source: str, options: DataOptions, has_images: bool = False) -> Dataset:
    files, validation, left_out = find_files(source, options.split, options.cache)
    if has_images:
        left_out = [file for file in left_out if not (mimetypes.guess_type(file.name)[0] or "").startswith("image/")]
    if not files:
        return _with_splits(source, options)
    data = replace(_of_files(source, files, options), left_out=_named("Files left out", left_out, source))
    if not validation:
        return data
    name = _named("", validation, source).strip(" :.")
    return replace(data, validation=lambda: _of_files(source, validation, options), validation_name=name)


def _named(heading: str, paths: list[Any], top: str) -> str:
    names = [str(path).removeprefix(os.path.join(os.path.expanduser(top), "")) for path in paths[:MOST_NAMED]]
    more = f" and {len(paths) - MOST_NAMED:,} more" * (len(paths) > MOST_NAMED)
    return f" {heading}: {', '.join(names)}{more}." if paths else ""


def _in(folder: Path, examples: Iterator[Example]) -> Iterator[Example]:
    return (replace(each, folder=folder) if isinstance(each, Chat) and each.images else each for each in examples)


def _of_files(source: str, files: list[Place], options: DataOptions) -> Dataset:
    def shard(pieces: list[Piece]) -> Shard:
        def read(notes: Notes) -> Iterator[Example]:
            for piece in pieces:
                yield from _in(Path(str(piece.file.parent)), read_piece(piece, options, notes))

        first, part, parts = pieces[0]
        name = f"{first}, part {part + 1} of {parts}" if parts > 1 else f"{first}{' and more' * (len(pieces) > 1)}"
        return Shard(name, [[*contents[piece.file], piece.part, piece.parts] for piece in pieces], read)

    contents = _contents(files)
    name = str(files[0]) if len(files) == 1 else f"{source} ({len(files)} files)"
    return Dataset(name, list(map(shard, cut_files(files, options))))


def _contents(files: list[Place]) -> dict[Place, list[Any]]:
    """Small data is known by its bytes, so it may move. Large data is known by its names, sizes and versions."""
    is_small = parts_for(sum(map(storage.size_of, files))) == 1

    def identify(file: Place) -> list[Any]:
        together = [file, file.with_suffix(".idx")] if format_of(file) == "megatron" else [file]
        return [file.suffixes[-2:], *(digest(each) if is_small else storage.stamp_of(each) for each in together)]

    return dict(zip(files, storage.side_by_side(identify, files), strict=True))


def _with_splits(source: str, options: DataOptions) -> Dataset:
    import datasets

    is_saved = is_saved_dataset(source)
    if is_saved and storage.is_url(source):
        raise DataError(
            f"{source} was written by save_to_disk, and each rank would have to download all of it at each start. "
            "Store it as Parquet files, with to_parquet, or copy it to a disk."
        )
    try:
        if is_saved:
            splits = datasets.load_from_disk(os.path.expanduser(source))
        else:
            # All splits are downloaded whichever is asked for. A part of one, such as train[:100], has to be asked for.
            split = options.split if "[" in options.split or "+" in options.split else None
            splits = datasets.load_dataset(source, options.data_config, split=split)
    except Exception as error:  # The Hub, the network and each format have exception types of their own.
        what = source if is_saved else f"There is no file {source}, and the Hub's dataset of that name"
        raise DataError(f"{what} cannot be loaded: {str(error)[:400]} Check the name and --data-config.") from None
    splits = splits if isinstance(splits, dict) else {options.split: splits}
    if options.split not in splits:
        raise MissingSplit(f"{source} has no split {options.split!r}. Give --split one of {', '.join(splits)}.")

    def one(split: str) -> Dataset:
        def shard(part: int) -> Shard:
            def read(notes: Notes) -> Iterator[Example]:
                share = share_of(len(rows), part, parts)
                tables = (rows[start : min(start + 64, share.stop)] for start in share[::64])
                numbered = arrow_rows((batch for table in tables for batch in table.to_batches()), name, share.start)
                return _in(Path(source if is_saved else "").expanduser(), read_rows(numbered, options, notes))

            return Shard(f"{name}, part {part + 1} of {parts}", [contents, part, parts], read)

        rows = splits[split].with_format("arrow")
        name = source if split == options.split else f"{source} ({split})"
        # A saved folder's fingerprint is a note in it, which stays the same when its files are replaced.
        files = storage.files_under(place_of(source)) if is_saved else []
        stored = _contents([file for file in files if file.suffix == ".arrow" and not file.name.startswith("cache-")])
        contents = key_of(splits[split]._fingerprint, split, *stored.values())
        parts = parts_for(rows.data.nbytes)
        return Dataset(name, list(map(shard, range(parts))))

    validation = next((name for name in VALIDATION if name in splits and options.split == "train"), "")
    left_out = _named("Splits left out", [name for name in splits if name not in (options.split, validation)], source)
    data = replace(one(options.split), left_out=left_out)
    return replace(data, validation=lambda: one(validation), validation_name=validation) if validation else data
