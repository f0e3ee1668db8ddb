"""Finds the files that a source names."""

import glob
import os
import re
from pathlib import Path

from sennit.errors import DataError

FORMATS = {".txt": "text", ".text": "text", ".md": "text", ".rst": "text", ".jsonl": "json", ".ndjson": "json"}
FORMATS |= {".json": "json", ".csv": "csv", ".tsv": "csv", ".parquet": "parquet"}
COMPRESSIONS = (".gz", ".bz2", ".xz", ".zst")
KNOWN = f"{', '.join(FORMATS)}, also compressed as {', '.join(COMPRESSIONS)}"
HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
NOT_DATA = re.compile(r"[._]|(readme|license|dataset_infos?)(\.|$)", re.IGNORECASE)
SPLITS = {"train", "test", "validation", "valid", "val", "dev", "eval"}


def _suffix(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def format_of(path: Path) -> str:
    return FORMATS.get(_suffix(path), "text")


def find_files(source: str, split: str = "train") -> list[Path]:
    """The files of a path, folder or glob, in a fixed order. There are none for a Hub name."""
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        if _suffix(path) not in ("", *FORMATS):
            raise DataError(f"Cannot tell the format of {path} from its name. Save it as one of {KNOWN}.")
        files = [path]
    elif source and os.path.isdir(path):
        inside = [file.relative_to(path) for file in path.rglob("*")]
        wanted = [file for file in inside if not any(map(NOT_DATA.match, file.parts)) and _is_of_split(file, split)]
        files = _usable([path / file for file in wanted], f"The folder {source} (split {split!r})")
    elif re.search(r"[*?[]", source):
        files = _usable(list(map(Path, glob.glob(str(path), recursive=True))), f"The pattern {source}")
    elif HUB_NAME.fullmatch(source) and _suffix(path) not in FORMATS and not os.path.isdir(path.parent):
        return []
    else:
        raise DataError(f"There is no data file {source}. Give a file, a folder, a glob, or a Hub name (owner/name).")
    try:
        for file in files:
            file.open("rb").close()
    except OSError as error:
        raise DataError(f"Cannot read the data file {file}: {error.strerror}. Check its permissions.") from None
    if not any(file.stat().st_size for file in files):
        raise DataError(f"The data file {files[0]} is empty. Give a file that has text to train on.")
    return files


def _is_of_split(file: Path, split: str) -> bool:
    """Text files have free names, such as "a test of time.txt", so only their whole name counts."""
    name = str(file).lower()
    words = set(re.split(r"[/\\.]" if format_of(file) == "text" else "[^a-z]+", name))
    return split.lower() in words or (split == "train" and not words & SPLITS)


def _usable(paths: list[Path], what: str) -> list[Path]:
    files = sorted(path for path in paths if _suffix(path) in FORMATS and not path.is_dir())
    if not files:
        raise DataError(f"{what} has no data files. Their names end in {KNOWN}.")
    kinds = {format_of(file) == "text": file for file in files}
    if len(kinds) > 1:
        raise DataError(
            f"{what} has both text files ({kinds[True].name}) and files of rows ({kinds[False].name}). "
            f"Choose with a glob, such as '{kinds[False].parent}/*{kinds[False].suffix}'."
        )
    return files
