"""Checks a value from a row: its size, and that it is text or JSON."""

import json
import re
from typing import Any

from sennit.errors import DataError

MAX_CHARACTERS = 2**24
MAX_NESTING = 32
NO_CHARACTER = re.compile("[\0\ud800-\udfff\ufdd0]")
LAST_WORD_END = re.compile(r".*\S(?= \S)", re.DOTALL)


def last_word_end(text: str) -> int:
    """Tokenizers start a new token at the space before a word, so a cut there changes nothing."""
    return found.end() if (found := LAST_WORD_END.match(text)) else len(text)


def plain(name: Any) -> str:
    return str(name).strip().casefold()


def is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value is None or value in ([], {})


def check_limits(row: Any, where: str) -> None:
    level = [row]
    size = 0
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, dict | list):
                below += value.values() if isinstance(value, dict) else value
        if size > MAX_CHARACTERS:
            raise too_long(where)
        if not (level := below):
            return
    raise too_deep(where)


def too_long(where: str) -> DataError:
    return DataError(f"{where} is longer than the limit of {MAX_CHARACTERS:,} characters. Split it into more rows.")


def too_deep(where: str) -> DataError:
    return DataError(f"{where} is nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")


def decoded(value: Any, where: str) -> Any:
    """A table's cell holds a list as JSON."""
    if not isinstance(value, str):
        return value
    try:
        value = json.loads(value)
    except ValueError as error:
        raise DataError(f"{where} is text, and not JSON ({error}). It must be a list.") from None
    except RecursionError:
        raise too_deep(where) from None
    check_limits(value, where)
    return value


def as_text(value: Any, where: str) -> str:
    """A number reads as it would in a CSV file."""
    if isinstance(value, int | float) and value == value:  # pandas writes NaN for an empty cell.
        return json.dumps(value)
    if not isinstance(value, str):
        raise DataError(f"{where} is {str(value)[:60]}, of type {type(value).__name__}. It must be text, in quotes.")
    if ("\0" in value or not value.isascii()) and (found := NO_CHARACTER.search(value)):
        raise DataError(f"{where} has {found[0]!a}, which is no character of a text. Remove it.")
    return value
