"""Finds which columns hold what, and turns a row into an example."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from sennit.data.options import DataOptions
from sennit.errors import DataError

MAX_CHARACTERS = 2**24
MAX_NESTING = 32
MAX_MESSAGES = 1000
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}

Columns = dict[str, str]
"""A column's plain name for each part of a row: text, or prompt and completion, or messages."""


@dataclass(frozen=True)
class Text:
    """A document, or a part of a long one."""

    where: str
    text: str
    starts: bool = True
    ends: bool = True


@dataclass(frozen=True)
class Chat:
    where: str
    messages: list[dict[str, Any]]
    first_answer: int = 0
    """The assistant's messages before this place belong to the prompt."""
    tools: Any = None
    is_pair: bool = False
    """Whether it came as two strings, which need no chat template."""


def plain(name: Any) -> str:
    return str(name).strip().casefold()


def fitting_columns(names: Iterable[str], options: DataOptions) -> list[Columns]:
    pair = {"prompt": options.prompt_column or "prompt", "completion": options.completion_column or "completion"}
    if options.text_column:
        kinds = [{"text": options.text_column}]
    elif options.messages_column:
        kinds = [{"messages": options.messages_column}]
    elif options.prompt_column or options.completion_column:
        kinds = [pair]
    else:
        kinds = [{"text": "text"}, pair, {"messages": "messages"}, {"messages": "conversations"}]
    present = set(map(plain, names))
    kinds = [{part: plain(name) for part, name in kind.items()} for kind in kinds]
    return [kind for kind in kinds if present >= set(kind.values())]


def choose_columns(names: list[str], options: DataOptions, where: str) -> Columns:
    fitting = fitting_columns(names, options)
    if len(fitting) == 1:
        return fitting[0]
    asked = [name for option, name in vars(options).items() if option.endswith("_column") and name]
    wanted = " and ".join(map(repr, asked)) or "text, prompt and completion, or messages"
    cause = "which can be read in more than one way" if fitting else f"but needs {wanted}"
    raise DataError(
        f"{where} has the columns {str(names)[:200]}, {cause}. Name the ones to train on with --text-column, "
        "--prompt-column and --completion-column, or --messages-column."
    )


def example_of(row: Mapping[str, Any], columns: Columns, where: str) -> Text | Chat | None:
    """None if the row has nothing to learn."""
    check_limits(row, where)
    values = {part: _cell(row, name, where) for part, name in columns.items()}
    places = {part: f"{where}, column {name!r}" for part, name in columns.items()}
    if any(value in (None, []) or (isinstance(value, str) and not value.strip()) for value in values.values()):
        return None
    if "text" in values:
        return Text(where, _string(values["text"], places["text"]))
    if "messages" in values:
        messages, first = _messages(_decoded(values["messages"], places["messages"]), places["messages"]), 0
    else:
        prompt, completion = (
            _messages(value if isinstance(value, list) else [{"role": role, "content": value}], places[part])
            for (part, value), role in zip(values.items(), ("user", "assistant"), strict=True)
        )
        messages, first = prompt + completion, len(prompt)
    others = {plain(name): value for name, value in row.items() if value and plain(name) not in columns.values()}
    if "system" in others and messages[0]["role"] != "system":
        system = _string(others["system"], f"{where}, column 'system'")
        messages, first = [{"role": "system", "content": system}, *messages], first + 1
    tools = _decoded(others.get("tools"), f"{where}, column 'tools'")
    is_pair = "prompt" in values and len(messages) == 2 and all(isinstance(value, str) for value in values.values())
    return Chat(where, messages, first, tools, is_pair)


def check_limits(row: Any, where: str) -> None:
    level, size = [row], 0
    for _ in range(MAX_NESTING + 1):
        size += sum(len(value) for value in level if isinstance(value, str))
        if size > MAX_CHARACTERS:
            raise too_long(where)
        holders = [value for value in level if isinstance(value, dict | list)]
        if not holders:
            return
        level = [item for holder in holders for item in (holder.values() if isinstance(holder, dict) else holder)]
    raise too_deep(where)


def too_long(where: str) -> DataError:
    return DataError(f"{where} is longer than the limit of {MAX_CHARACTERS:,} characters. Split it into more rows.")


def too_deep(where: str) -> DataError:
    return DataError(f"{where} is nested deeper than the limit of {MAX_NESTING} levels. Flatten it.")


def _cell(row: Mapping[str, Any], name: str, where: str) -> Any:
    found = [key for key in row if plain(key) == name]
    if len(found) != 1:
        cause = f"has the columns {found}, which differ only in spelling" if found else f"has no column {name!r}"
        raise DataError(f"{where} {cause}. Give every row one column {name!r}.")
    return row[found[0]]


def _decoded(value: Any, where: str) -> Any:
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


def _string(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise DataError(f"{where} is {str(value)[:60]}, of type {type(value).__name__}. It must be text, in quotes.")
    if found := re.search("[\0\ud800-\udfff]", value):
        raise DataError(f"{where} has {found[0]!a}, which is no character of a text. Remove it.")
    return value


def _messages(value: Any, where: str) -> list[dict[str, Any]]:
    if not value or not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise DataError(f"{where} is {str(value)[:60]}. It must be a list of messages, each with role and content.")
    if len(value) > MAX_MESSAGES:
        raise DataError(f"{where} has {len(value)} messages, past the limit of {MAX_MESSAGES}. Split the chat.")
    return [_message(message, f"{where}, message {number}") for number, message in enumerate(value, start=1)]


def _message(given: dict[str, Any], where: str) -> dict[str, Any]:
    # Parquet fills the keys that only other messages have with nulls, and templates ask which keys there are.
    message = {plain(key): value for key, value in given.items() if value is not None}
    role, content = message.pop("from", message.get("role")), message.pop("value", message.get("content"))
    if plain(role) not in ROLES:
        raise DataError(f"{where} has the role {str(role)[:40]!r}. Use one of {', '.join(ROLES)}.")
    if content is None and not message.get("tool_calls"):
        raise DataError(f"{where} has no content. Give it some, or remove the message.")
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = "".join(_string(part.get("text"), where) for part in content)
    return message | {"role": ROLES[plain(role)], "content": _string("" if content is None else content, where)}
