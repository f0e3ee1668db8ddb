"""Brings chat messages into one form, whichever tool saved them."""

import json
from typing import Any

from sennit.data.image_parts import PLACE, SOURCES, is_image_part, source_in
from sennit.data.notes import Notes
from sennit.data.values import as_text, decoded, is_empty, plain
from sennit.errors import DataError

MAX_MESSAGES = 1000
ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
ROLES |= {"human": "user", "gpt": "assistant", "model": "assistant"}
ROLES |= dict.fromkeys(("observation", "function", "ipython"), "tool")
REASONING = ("reasoning_content", "thinking", "reasoning")
"""Templates differ in which of these they read, so a message that has one gets all."""

Message = dict[str, Any]


def read_messages(value: Any, where: str, notes: Notes) -> list[Message]:
    if not value or not isinstance(value, list) or not all(isinstance(message, dict) for message in value):
        raise DataError(f"{where} is {str(value)[:60]}. It must be a list of messages, each with role and content.")
    if len(value) > MAX_MESSAGES:
        raise DataError(f"{where} has {len(value)} messages, past the limit of {MAX_MESSAGES}. Split the chat.")
    return [_message(message, f"{where}, message {number}", notes) for number, message in enumerate(value, start=1)]


def _message(given: Message, where: str, notes: Notes) -> Message:
    # Templates ask which keys there are, and some tools write every key that any message has.
    message = {plain(key): value for key, value in given.items() if value is not None and value != []}
    role = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if (known_role := ROLES.get(plain(role))) is None:
        raise DataError(f"{where} has the role {str(role)[:40]!r}. Use one of {', '.join(ROLES)}.")
    if content is None and "tool_calls" not in message and given.get("content") != []:
        raise DataError(f"{where} has no content. Give it some, or remove the message.")
    parts: list[Any] = content if isinstance(content, list) else [None]
    images = [source_in(part, where) for part in parts if is_image_part(part)]
    if images and known_role == "assistant":
        raise DataError(f"{where} is an answer with an image, and a model learns to write only text. Take it out.")
    texts = [part for part in parts if not (images and is_image_part(part))]
    if all(isinstance(part, dict) and part.get("type") == "text" for part in texts):
        keys = (key for part in texts for key, value in part.items() if key not in ("type", "text") and value)
        notes.add_each(f"messages with the unused key {key[:40]!r} in their content" for key in keys)
        content = "".join(PLACE if is_image_part(part) else as_text(part.get("text"), where) for part in parts)
    elif isinstance(content, list) and (images or known_role != "tool"):
        other = next(part for part in texts if not isinstance(part, dict) or part.get("type") != "text")
        raise DataError(
            f"{where} has the part {str(other)[:60]}. It must be text or an image: video and sound are not read."
        )
    elif known_role == "tool" and isinstance(content, dict | list):
        content = json.dumps(content, ensure_ascii=False)
    if message:
        _settle_other_keys(message, where, notes)
    if images:
        return {"role": known_role, "content": content, SOURCES: images} | message
    return {"role": known_role, "content": as_text("" if content is None else content, where)} | message


def _settle_other_keys(message: Message, where: str, notes: Notes) -> None:
    if "tool_calls" in message:
        calls = decoded(message["tool_calls"] or "[]", f"{where}, tool_calls")
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, where, notes) for call in calls]
        if not calls:
            del message["tool_calls"]
    thoughts = [as_text(value, where) for name in REASONING if not is_empty(value := message.pop(name, None))]
    if thoughts:
        message |= dict.fromkeys(REASONING, thoughts[0])
        notes.add("messages with a second, unused field of reasoning", len(set(thoughts)) > 1)
    if message.get("weight", 1) not in (0, 1, "0", "1"):
        raise DataError(f"{where} has the weight {str(message['weight'])[:40]}. Use 0 to leave it unlearned, or 1.")


def _tool_call(call: Any, where: str, notes: Notes) -> Any:
    """In transformers' form, whose arguments are an object. OpenAI's API gives them as JSON text."""
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f"{where} has the tool call {str(call)[:60]}. It must be an object with name and arguments.")
    arguments = function.get("arguments")
    try:
        arguments = {} if is_empty(arguments) else decoded(arguments, where)
    except DataError:
        notes.add("tool calls whose arguments are not JSON, and stay text")
    if function is call:
        function = {"name": call["name"]}
        call = {key: value for key, value in call.items() if key not in ("name", "arguments")}
    others = {key: value for key, value in call.items() if value is not None}
    return others | {"type": "function", "function": function | {"arguments": arguments}}


def is_answer(message: Message) -> bool:
    return message["role"] == "assistant" and bool(message["content"].strip() or "tool_calls" in message)


def has_weight(message: Message) -> bool:
    return message.get("weight", 1) not in (0, "0")
