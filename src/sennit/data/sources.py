"""Finds the files that a source names, and those beside them that are left out."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from sennit.errors import DataError

FORMATS = {".txt": "text", ".text": "text", ".md": "text", ".rst": "text", ".jsonl": "json", ".ndjson": "json"}
FORMATS |= {".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
KNOWN = f"{', '.join(FORMATS)}, also compressed as {', '.join(COMPRESSIONS)}"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
NOT_DATA = re.compile(r"[._]|(readme|license|dataset_infos?)(\.|$)", re.IGNORECASE)
VALIDATION = ("validation", "valid", "val", "dev", "eval")
SPLITS = {"train", "test", *VALIDATION}
# val/a.jsonl, dev.csv, chats_val.jsonl or validation-00000-of-00002.parquet, but not dev_tools_faq.jsonl.
VALIDATION_FILE = re.compile(
    rf"(^|/)({'|'.join(VALIDATION)})/|(^|[/_.-])({'|'.join(VALIDATION)})([_.-]?\d[^/]*|\.[^/]+)$"
)
RUN_ENTRIES = {"checkpoints", "model", "metrics.jsonl", "tensorboard", "tokenizer", "options.toml", "report.html"}


class MissingSplit(DataError):
    """A source has no data of the split that was asked for."""


class Files(NamedTuple):
    chosen: list[Path]
    """In a fixed order. There are none for a Hub name, or a folder from `save_to_disk`."""
    validation: list[Path]
    left_out: list[Path]


def _suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def format_of(path: Path) -> str:
    return FORMATS.get(_suffix(path), "text")


def is_saved_dataset(source: str) -> bool:
    folder = os.path.expanduser(source)
    is_one_split = os.path.isfile(f"{folder}/state.json") and os.path.isfile(f"{folder}/dataset_info.json")
    return is_one_split or os.path.isfile(f"{folder}/dataset_dict.json")


def find_files(source: str, split: str = "train", cache: Path | None = None) -> Files:
    """`source` is a path, a folder or a glob. `cache` is the folder of tokens, which may lie inside it."""
    path = Path(os.path.expanduser(source))
    validation = []
    if os.path.isfile(path):
        if _suffix(path) not in ("", *FORMATS):
            raise DataError(f"Cannot tell the format of {path} from its name. Save it as one of {KNOWN}.")
        found = files = [path]
    elif is_saved_dataset(source):
        return Files([], [], [])
    elif source and os.path.isdir(path):
        found = [file for file in _users_files(path.rglob("*"), cache) if not _is_in_hidden_folder(file, path)]
        names = {file: file.relative_to(path) for file in found if _suffix(file) in FORMATS}
        names = {file: name for file, name in names.items() if not any(map(NOT_DATA.match, name.parts))}
        files = [file for file, name in names.items() if _is_of_split(name, split)]
        _require_one_kind(files, f"The folder {source} (split {split!r})")
        others = (file for file in names.keys() - files if split == "train")
        validation = sorted(file for file in others if VALIDATION_FILE.search(names[file].as_posix().lower()))
    elif re.search(r"[*?[]", source):
        found = _users_files(map(Path, glob.glob(str(path), recursive=True)), cache)
        _require_one_kind(files := [file for file in found if _suffix(file) in FORMATS], f"The pattern {source}")
    elif HUB_NAME.fullmatch(source) and _suffix(path) not in FORMATS and not os.path.isdir(path.parent):
        return Files([], [], [])
    else:
        raise DataError(f"There is no data file {source}. Give a file, a folder, a glob, or a Hub name (owner/name).")
    try:
        for file in files:
            file.open("rb").close()
    except OSError as error:
        raise DataError(f"Cannot read the data file {file}: {error.strerror}. Check its permissions.") from None
    if not any(file.stat().st_size for file in files):
        raise DataError(f"The data file {files[0]} is empty. Give a file that has text to train on.")
    others = (file for file in set(found) - {*files, *validation})
    return Files(files, validation, sorted(file for file in others if file.name[0] != "." or _suffix(file) in FORMATS))


def _users_files(paths: Iterable[Path], cache: Path | None) -> list[Path]:
    """Without what Sennit itself writes, since a run's folder or the cache may lie among the data."""

    def is_ours(path: Path) -> bool:
        entries = (entry for entry in (path, *path.parents) if entry.name in RUN_ENTRIES)
        in_run = any(
            (entry.parent / "options.toml").exists() and (entry.parent / ".lock").exists() for entry in entries
        )
        is_cached = bool(re.search(r"(^|/)[0-9a-f]{32}(\.\w+)?(/[^/]+)?$", path.as_posix()))
        return in_run or (is_cached and cache is not None and path.resolve().is_relative_to(cache.resolve()))

    return sorted(path for path in paths if not path.is_dir() and not is_ours(path))


def _is_in_hidden_folder(file: Path, top: Path) -> bool:
    return any(part.startswith(".") for part in file.relative_to(top).parts[:-1])


def _is_of_split(file: Path, split: str) -> bool:
    """Text files have free names, such as "a test of time.txt", so only their whole name counts."""
    name = str(file).lower()
    words = set(re.split(r"[/\\.]" if format_of(file) == "text" else "[^a-z]+", name))
    return split.lower() in words or (split == "train" and not words & SPLITS)


def _require_one_kind(files: list[Path], what: str) -> None:
    if not files:
        raise MissingSplit(
            f"{what} has no data files. Their names end in {KNOWN}. A file with a split's name in its own, such as "
            "dev or test, is read only if you name it, or with a glob."
        )
    kinds = {format_of(file) == "text": file for file in files}
    if len(kinds) > 1:
        raise DataError(
            f"{what} has both text files ({kinds[True].name}) and files of rows ({kinds[False].name}). "
            f"Choose with a glob, such as '{kinds[False].parent}/*{kinds[False].suffix}'."
        )
