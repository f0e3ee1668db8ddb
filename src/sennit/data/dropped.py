"""Finds the parts of a chat that its template leaves out."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from sennit.data.image_parts import PLACE
from sennit.data.messages import REASONING, Message

THINK = "<think>"
END_OF_THINK = "</think>"
ESSENTIAL = {"tool calls", "tool results", "user messages", "answers", "<think> text"}
"""Without one of these, a chat would teach an empty or cut answer, or one that comes from nowhere."""
NAMES = {"tool": "tool results", "user": "user messages", "assistant": "answers"}
KNOWN_KEYS = {"role", "content", "tool_calls", "weight", *REASONING}


def dropped_from(message: Message, text: str, is_learned: bool) -> Iterator[str]:
    """The names of the message's parts that `text` lacks."""
    role = message["role"]
    content = message["content"]
    # Most templates leave an earlier answer's reasoning out, as they do at inference.
    reasoning = "reasoning" if is_learned else "reasoning in unlearned messages"
    if not has_all(text, content):
        thought, _, rest = content.rpartition(END_OF_THINK) if role == "assistant" else ("", "", content)
        if not has_all(text, thought.split(THINK)):
            yield "<think> text" if is_learned else reasoning
        if not has_all(text, rest.split(PLACE)):
            yield NAMES.get(role, f"{role} messages")
    if len(message) == 2:
        return
    if not has_all(text, message.get(REASONING[0])):
        yield reasoning
    for call in message.get("tool_calls", ()):
        function = call.get("function") if isinstance(call, dict) else None
        if not isinstance(function, dict):
            continue
        if not has_all(text, [function.get("name"), function.get("arguments")], with_keys=True):
            yield "tool calls"
        others = [*call.items(), *function.items()]
        unused = (key for key, value in others if key not in ("type", "function", "name", "arguments"))
        yield from (
            f"tool calls' {key[:40]!r}" for key in unused if not has_all(text, [call.get(key), function.get(key)])
        )
    for key, value in message.items():
        if key not in KNOWN_KEYS and not has_all(text, value if isinstance(value, str | list | dict) else str(value)):
            yield f"messages' {key[:40]!r}"


def has_all(text: str, value: Any, with_keys: bool = False) -> bool:
    """Whether each string in `value` is in `text`, as it is or in a way that templates quote it."""
    if isinstance(value, dict):
        inner = [*value, *value.values()] if with_keys else [each for key, each in value.items() if key != "type"]
        return has_all(text, inner, with_keys)
    if isinstance(value, list):
        return all(has_all(text, each, with_keys) for each in value)
    if not isinstance(value, str) or (value := value.strip()) in text:
        return True
    quoted = [json.dumps(value, ensure_ascii=False), json.dumps(value), repr(value)]
    squeezed = _squeezed(text)
    return any(_squeezed(form) in squeezed for form in (value, *(each[1:-1] for each in quoted)))


@lru_cache(2)  # A long prompt is asked about once for each of its strings.
def _squeezed(text: str) -> str:
    return "".join(text.replace("\\", "").split()).casefold()
