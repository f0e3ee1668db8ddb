"""Opens a source of data: files, a folder from `save_to_disk`, or a data set on the Hub."""

import hashlib
import itertools
import mimetypes
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sennit.data.columns import Chat, Text
from sennit.data.notes import Notes
from sennit.data.options import DataOptions
from sennit.data.readers import arrow_rows, read_file, read_rows
from sennit.data.sources import VALIDATION, MissingSplit, find_files, is_saved_dataset
from sennit.errors import DataError

MOST_NAMED = 10


@dataclass(frozen=True)
class Dataset:
    name: str
    contents: Any
    """Changes whenever the data does."""
    read: Callable[[Notes], Iterator[Text | Chat]]
    left_out: str = ""
    """A sentence that names the source's files or splits that are not read."""
    validation: "Callable[[], Dataset] | None" = None
    validation_name: str = ""


def open_dataset(source: str, options: DataOptions, has_images: bool = False) -> Dataset:
    files, validation, left_out = find_files(source, options.split, options.cache)
    if has_images:
        left_out = [file for file in left_out if not (mimetypes.guess_type(file)[0] or "").startswith("image/")]
    if not files:
        return _with_splits(source, options)
    data = replace(_local(source, files, options), left_out=_named("Files left out", left_out, source))
    if not validation:
        return data
    name = _named("", validation, source).strip(" :.")
    return replace(data, validation=lambda: _local(source, validation, options), validation_name=name)


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _named(heading: str, paths: list[Any], top: str) -> str:
    names = [str(path).removeprefix(os.path.join(os.path.expanduser(top), "")) for path in paths[:MOST_NAMED]]
    more = f" and {len(paths) - MOST_NAMED:,} more" * (len(paths) > MOST_NAMED)
    return f" {heading}: {', '.join(names)}{more}." if paths else ""


def _in(folder: Path, examples: Iterator[Text | Chat]) -> Iterator[Text | Chat]:
    return (replace(each, folder=folder) if isinstance(each, Chat) and each.images else each for each in examples)


def _local(source: str, files: list[Path], options: DataOptions) -> Dataset:
    def read(notes: Notes) -> Iterator[Text | Chat]:
        return itertools.chain.from_iterable(_in(file.parent, read_file(file, options, notes)) for file in files)

    contents = [(file.suffixes[-2:], digest(file)) for file in files]
    name = str(files[0]) if len(files) == 1 else f"{source} ({len(files)} files)"
    return Dataset(name, contents, read)


def _with_splits(source: str, options: DataOptions) -> Dataset:
    import datasets

    is_saved = is_saved_dataset(source)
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
        def read(notes: Notes) -> Iterator[Text | Chat]:
            batches = (batch for table in rows.iter(batch_size=64) for batch in table.to_batches())
            return _in(
                Path(source if is_saved else "").expanduser(), read_rows(arrow_rows(batches, name), options, notes)
            )

        rows = splits[split].with_format("arrow")
        name = source if split == options.split else f"{source} ({split})"
        # A saved folder's fingerprint is a note in it, which stays the same when its files are replaced.
        files = [digest(Path(file["filename"])) for file in rows.cache_files] if is_saved else []
        return Dataset(name, [splits[split]._fingerprint, *files], read)

    validation = next((name for name in VALIDATION if name in splits and options.split == "train"), "")
    left_out = _named("Splits left out", [name for name in splits if name not in (options.split, validation)], source)
    data = replace(one(options.split), left_out=left_out)
    return replace(data, validation=lambda: one(validation), validation_name=validation) if validation else data
