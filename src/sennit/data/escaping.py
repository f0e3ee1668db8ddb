"""Decides which names in a chat stay text, and refuses prompts that a template has rendered already."""

from dataclasses import replace
from typing import Any

from sennit.data.columns import Chat
from sennit.data.control_tokens import ControlTokens, special_tokens
from sennit.data.template import ChatTemplate
from sennit.errors import DataError


class Escaper:
    """For one template, or for none."""

    def __init__(self, tokenizer: Any, template: ChatTemplate | None) -> None:
        special = special_tokens(tokenizer)
        added = tokenizer.get_added_vocab()
        frame, source = (template.frame(), template.source) if template else ("", "")
        # Some tokenizers, such as DeepSeek's, do not call the tokens between turns special.
        self._controls = ControlTokens(special | {name for name in added if name in frame})
        # An answer may write `<tool_call>` itself, but a tool's result must not close its own tags.
        self._in_results = ControlTokens(special | {name for name in added if name in frame or name in source})
        self._asking = template.asking() if template else ""
        self._opening = tokenizer.bos_token or ""

    def guarded(self, chat: Chat) -> Chat:
        first, *others = chat.messages
        self._refuse_if_rendered(chat)
        if chat.separator is not None:
            # The template or the tokenizer writes that token again.
            first = first | {"content": first["content"].removeprefix(self._opening)}
        messages = [
            (self._in_results if message["role"] == "tool" else self._controls).guarded(message)
            for message in (first, *others)
        ]
        return replace(chat, messages=messages, variables=self._in_results.guarded(chat.variables))

    def _refuse_if_rendered(self, chat: Chat) -> None:
        prompt = chat.messages[0]["content"].strip()
        controls = self._controls.pattern
        if len(chat.messages) != 2 or not (found := controls.findall(prompt)):
            return
        starts_so = bool(controls.match(prompt)) and len(found) > 1
        ends_so = bool(self._asking) and prompt.endswith(self._asking)
        if (starts_so and ends_so) or ((starts_so or ends_so) and chat.separator is not None):
            raise DataError(
                f"{chat.where} has a prompt that a chat template has rendered already, with {found[0]} in it. Give the "
                "plain prompt or its messages. Or give prompts and completions as text, and add --rendered."
            )
