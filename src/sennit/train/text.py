"""Reads the training text."""

from pathlib import Path

from sennit.errors import DataError


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"Cannot read the data file {path}: {error.strerror}. Give a text file's path.") from None
    except UnicodeDecodeError as error:
        raise DataError(f"The data file {path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    if "\0" in text:
        raise DataError(f"The data file {path} has NUL bytes, so it is binary or UTF-16. Save it as UTF-8.")
    if not text.strip():
        raise DataError(f"The data file {path} is empty. Give a file that has text to train on.")
    return text
