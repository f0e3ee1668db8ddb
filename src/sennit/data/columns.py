"""Finds which columns hold what, and turns a row into an example."""

import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from sennit.data.image_parts import Source, take_images
from sennit.data.messages import Message, read_messages
from sennit.data.notes import Notes
from sennit.data.options import DataOptions
from sennit.data.values import as_text, check_limits, decoded, is_empty, plain
from sennit.errors import DataError

Columns = dict[str, str]
"""A column's plain name for each part of a row: text, or prompt and completion, or messages."""
ALPACA = {"prompt": "instruction", "completion": "output"}
PREFERENCE = {"chosen": "chosen", "rejected": "rejected"}
MESSAGES_AS_JSON = re.compile(r'\s*\[\s*\{\s*"(role|from|content|value)"\s*:')


@dataclass(frozen=True)
class Text:
    """A document, or a part of a long one."""

    where: str
    text: str
    starts: bool = True
    ends: bool = True
    is_file: bool = False
    """A text file, as opposed to a row."""


@dataclass(frozen=True)
class Chat:
    where: str
    messages: list[Message]
    first_answer: int = 0
    """The assistant's messages before this place belong to the prompt."""
    variables: dict[str, Any] = field(default_factory=dict)
    """What else the template gets, such as `tools`."""
    separator: str | None = None
    """If it came as two strings, which need no chat template: what then goes between them."""
    images: tuple[Source, ...] = ()
    folder: Path = Path()
    """Where the images' paths start from."""
    is_plain: bool = False
    """Whether its two strings are joined as they are, even if there is a chat template."""
    rejected: "Chat | None" = None
    """Of a preference pair: the same prompt with the worse answer."""


def fitting_columns(names: Iterable[str], options: DataOptions, lenient: bool = False) -> list[Columns]:
    present = set(map(plain, names))

    def fitting(*kinds: Columns) -> list[Columns]:
        plain_kinds = [{part: plain(name) for part, name in kind.items()} for kind in kinds]
        return [kind for kind in plain_kinds if present >= set(kind.values())]

    pair = {"prompt": options.prompt_column or "prompt", "completion": options.completion_column or "completion"}
    if options.objective == "dpo":
        without_prompt = [] if options.prompt_column else fitting(PREFERENCE)
        return fitting(PREFERENCE | {"prompt": pair["prompt"]}) or without_prompt
    if options.text_column:
        return fitting({"text": options.text_column})
    if options.messages_column:
        return fitting({"messages": options.messages_column})
    if options.prompt_column or options.completion_column:
        return fitting(pair)
    usual = fitting({"text": "text"}, pair, {"messages": "messages"}, {"messages": "conversations"})
    # The original Alpaca also has each row as one text, in a format of its own.
    yields_to_alpaca = not usual or (usual == [{"text": "text"}] and not lenient)
    return (yields_to_alpaca and fitting(ALPACA)) or usual


def choose_columns(names: list[str], options: DataOptions, where: str, lenient: bool = False) -> Columns:
    fitting = fitting_columns(names, options, lenient)
    if len(fitting) == 1:
        return fitting[0]
    if options.objective == "dpo":
        prompt = options.prompt_column or "any prompt"
        raise DataError(f"{where} has the columns {str(names)[:200]}. DPO needs chosen, rejected and {prompt}.")
    if not fitting and {*map(plain, names)} >= PREFERENCE.keys() and not options.named_columns:
        raise DataError(f"{where} is a preference pair. Add --objective dpo, or name the columns to train on.")
    wanted = " and ".join(map(repr, options.named_columns))
    wanted = wanted or "text, prompt and completion, instruction and output, or messages"
    cause = "which can be read in more than one way" if fitting else f"but needs {wanted}"
    raise DataError(
        f"{where} has the columns {str(names)[:200]}, {cause}. Name the ones to train on with --text-column, "
        "--prompt-column and --completion-column, or --messages-column."
    )


def example_of(row: Mapping[str, Any], columns: Columns, where: str, notes: Notes) -> Text | Chat | None:
    """None if the row has nothing to learn."""
    check_limits(row, where)
    keys = {part: _key(row, name, where) for part, name in columns.items()}
    values = {part: row[key] for part, key in keys.items()}
    unused = {key: value for key, value in row.items() if key not in keys.values() and not is_empty(value)}

    def take(name: str) -> Any:
        return next((unused.pop(key) for key in list(unused) if plain(key) == name), None) if unused else None

    if columns.get("prompt") == "instruction" and (given := take("input")) is not None:
        parts = (as_text(part, where) for part in (values["prompt"], given) if not is_empty(part))
        values["prompt"] = "\n\n".join(parts)
    if empty := [columns[part] for part, value in values.items() if is_empty(value)]:
        is_blank = len(empty) == len(values) and not unused
        notes.add("empty rows skipped" if is_blank else f"rows skipped whose {empty[0]!r} is empty")
        return None
    places = {part: f"{where}, column {name!r}" for part, name in columns.items()}
    if "chosen" in values:
        return _pair(values, places, unused, where, notes)
    if "text" in values:
        example: Text | Chat = Text(where, as_text(values["text"], places["text"]))
    else:
        messages, first = _messages(values, places, notes)
        if messages[0]["role"] != "system" and (system := take("system")) is not None:
            system = as_text(system, f"{where}, column 'system'")
            messages, first = [{"role": "system", "content": system}, *messages], first + 1
        variables = _variables(given, where, notes) if (given := take("chat_template_kwargs")) else {}
        if tools := decoded(take("tools"), f"{where}, column 'tools'"):
            variables["tools"] = [decoded(tool, where) for tool in tools] if isinstance(tools, list) else [tools]
        is_pair = "prompt" in values and len(messages) == 2 and not any(map(_holds_messages, values.values()))
        images = take_images(messages, None if notes.lenient else take("images") or take("image"), where)
        example = Chat(where, messages, first, variables, "\n\n" * (columns == ALPACA) if is_pair else None, images)
    notes.add_each(f"rows with the unused column {key[:40]!r}" for key in unused)
    return example


def _pair(
    values: dict[str, Any], places: dict[str, str], others: dict[str, Any], where: str, notes: Notes
) -> Chat | None:
    """In any of TRL's forms: strings or messages, with the prompt apart or at the start of both answers."""
    prompt, answers = values.get("prompt"), [values[part] for part in PREFERENCE]
    are_chats = all(map(_holds_messages, answers))
    answers = [decoded(a, places[part]) if are_chats else a for part, a in zip(PREFERENCE, answers, strict=True)]
    if answers[0] == answers[1]:
        notes.add("pairs skipped whose two answers are the same")
        return None
    is_plain = prompt is None and not are_chats
    # Many sets have the prompt in a column, and again at the start of both chats.
    first, second = answers if are_chats else [as_text(each, where) for each in answers]
    shared: Any = first[: sum(takewhile(bool, map(operator.eq, first, second)))]
    if prompt is None or (are_chats and shared and not _holds_messages(prompt)):
        prompt = re.sub(r"\s+\S*\Z", "", shared) if is_plain else shared
        answers = [each[len(prompt) :] for each in answers]
    if any(map(is_empty, (prompt, *answers))):
        notes.add("pairs skipped that have no prompt, or only one answer")
        return None
    columns = {"prompt": "prompt", "completion": "completion"}
    chosen, rejected = (
        example_of(others | {"prompt": prompt, "completion": answer}, columns, where, its_notes)
        for answer, its_notes in zip(answers, (notes, Notes()), strict=True)
    )
    assert isinstance(chosen, Chat) and isinstance(rejected, Chat)
    if chosen.images or rejected.images:
        raise DataError(f"{where} has an image, and DPO reads only text. Take the row out.")
    return replace(chosen, is_plain=is_plain, rejected=replace(rejected, is_plain=is_plain))


def _key(row: Mapping[str, Any], name: str, where: str) -> str:
    found = [key for key in row if plain(key) == name]
    if len(found) != 1:
        cause = f"has the columns {found}, which differ only in spelling" if found else f"has no column {name!r}"
        raise DataError(f"{where} {cause}. Give every row one column {name!r}.")
    return found[0]


def _holds_messages(value: Any) -> bool:
    if not (isinstance(value, str) and MESSAGES_AS_JSON.match(value)):
        return isinstance(value, list)
    try:
        return bool(read_messages(decoded(value, ""), "", Notes()))
    except DataError:
        return False


def _messages(values: dict[str, Any], places: dict[str, str], notes: Notes) -> tuple[list[Message], int]:
    """The messages, and how many of them are the prompt."""
    parts = []
    for part, value in values.items():
        if part != "messages" and not _holds_messages(value):
            value = [{"role": "user" if part == "prompt" else "assistant", "content": as_text(value, places[part])}]
        parts.append(read_messages(decoded(value, places[part]), places[part], notes))
    return [message for part in parts for message in part], sum(map(len, parts[:-1]))


def _variables(value: Any, where: str, notes: Notes) -> dict[str, Any]:
    try:
        if isinstance(variables := decoded(value, where), dict):
            return dict(variables)
    except DataError:
        pass
    error = DataError(
        f"{where}, column 'chat_template_kwargs' must be an object, such as {{\"enable_thinking\": true}}."
    )
    notes.refuse(error, "rows with the unused column 'chat_template_kwargs'")
    return {}
