"""Runs a chat template, and finds out by trial in which form it wants messages and how it ends an answer."""

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from transformers.utils.chat_template_utils import _compile_jinja_template, render_jinja_template

from sennit.data.image_parts import PLACE
from sennit.data.messages import Message

# Some templates print the date, and a run that resumes tomorrow needs the same tokens.
DATE = datetime(2025, 1, 1)
DATE_MACRO = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{DATE:%{code}}')" for code in "aAbBdFHIjmMpSTyY")
    + " | replace('%-d', '1') | replace('%-m', '1') }}{% endmacro %}\n"
)

QUESTION = {"role": "user", "content": "trial_question"}
ANSWER = {"role": "assistant", "content": "trial_answer"}
SYSTEM = {"role": "system", "content": "trial_system"}
FUNCTION = {"name": "trial_tool", "arguments": {"trial_key": "trial_value"}}
# Mistral's templates insist on an id of nine characters.
CALL = {**ANSWER, "content": "", "tool_calls": [{"id": "trial0001", "type": "function", "function": FUNCTION}]}
RESULT = {"role": "tool", "content": "trial_result", "name": "trial_tool", "tool_call_id": "trial0001"}

Spans = list[tuple[int, int]]


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, Any], special_tokens: Sequence[str]) -> None:
        """`named_tokens` has `eos_token` and the like."""
        self.source = source
        self._named_tokens = {"tools": None, "documents": None, **named_tokens}
        # `apply_chat_template` would copy and check every message in each of a chat's renderings.
        self._compiled = _compile_jinja_template(source)
        self._globals = {**self._compiled.globals, **self._named_tokens, "strftime_now": DATE.strftime}
        self._has_tags = bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", source))
        self._special_tokens = tuple(sorted(special_tokens, key=lambda token: (token not in source, -len(token))))
        self._wants_parts = False
        self._wants_json_text = False
        self._no_content = ""
        self._find_form()
        self.epilogue = self._find_epilogue()
        """What it writes after a chat's last answer has ended, such as Phi-3's end of text."""
        self._closes_answers = bool(self.closing_tokens(self._trial(QUESTION, ANSWER).removesuffix(self.epilogue)))
        self._openers = {False: self._opener(ANSWER, QUESTION), True: self._opener(CALL, RESULT)}

    def in_its_form(self, message: Message) -> Message:
        if "tool_calls" in message:
            calls = [_with_json_text(call) if self._wants_json_text else call for call in message["tool_calls"]]
            message = message | {"tool_calls": calls, "content": message["content"] or self._no_content}
        if PLACE in (message["content"] or ""):
            pieces = filter(None, re.split(f"({PLACE})", message["content"]))
            parts = [{"type": "image"} if piece == PLACE else {"type": "text", "text": piece} for piece in pieces]
            return message | {"content": parts}
        return message | {"content": [{"type": "text", "text": message["content"]}]} if self._wants_parts else message

    def render(self, messages: list[Message], variables: Mapping[str, Any], asks: bool) -> str:
        """`messages` are in its form. With `asks`, the text is the prompt that inference would use."""
        known = {**self._globals, **variables, "messages": messages, "add_generation_prompt": asks}
        return "".join(self._compiled.root_render_func(self._compiled.new_context(known, shared=True)))

    def tagged_spans(self, messages: list[Message], variables: Mapping[str, Any]) -> Spans:
        """What the template's own generation tags enclose."""
        if not self._has_tags:
            return []
        keywords = {**self._named_tokens, **variables, "return_assistant_tokens_mask": True}
        # This call passes no function on, so the date comes from a macro.
        return render_jinja_template([messages], chat_template=DATE_MACRO + self.source, **keywords)[1][0]

    def closing_tokens(self, text: str, start: int = 0) -> Spans:
        """The special tokens after `start` that have nothing but others and white space after them."""
        spans: Spans = []
        end = len(text.rstrip())
        while text.endswith(self._special_tokens, start, end):
            token = next(token for token in self._special_tokens if text.endswith(token, start, end))
            spans.insert(0, (end - len(token), end))
            end = len(text[: end - len(token)].rstrip())
        return spans

    def opener(self, of_tool_result: bool) -> str | None:
        """Where an answer has no end of its own, as in GLM: the next turn's first token, at which generation stops."""
        return None if self._closes_answers else self._openers[of_tool_result] or self._openers[False]

    def frame(self) -> str:
        """All that it writes around the messages of a plain chat."""
        return self._trial(SYSTEM, QUESTION, ANSWER) + self._trial(QUESTION, ANSWER, QUESTION, asks=True)

    def asking(self) -> str:
        """What it writes after a question, for the answer to follow."""
        return self._trial(QUESTION, asks=True).partition(QUESTION["content"])[2].strip()

    def _find_epilogue(self) -> str:
        chats = (QUESTION, ANSWER), (QUESTION, ANSWER, QUESTION)
        last, continued = (self._trial(*chat).partition(ANSWER["content"])[2] for chat in chats)
        tokens = list(re.finditer("|".join(map(re.escape, self._special_tokens)), last)) if self._special_tokens else []
        shared = [token for token in tokens if continued.startswith(last[: token.end()])]
        if not shared:
            return ""
        # Words among the tokens are the next turn's header, which an early Llama 3.1 writes even unasked.
        has_header = any(last[a.end() : b.start()].strip() for a, b in itertools.pairwise(tokens))
        epilogue = last[shared[0 if has_header else -1].end() :]
        return epilogue if epilogue.strip() else ""

    def _opener(self, answer: Message, following: Message) -> str:
        ended = self._trial(QUESTION, answer).rstrip()
        continued = self._trial(QUESTION, answer, following)
        # An earlier answer may lose its reasoning block, so only the last words are sure to be the same.
        *_, rest = continued.partition(ended[ended.rfind("trial_") :]) if ended else ("",)
        token = next((token for token in self._special_tokens if rest.lstrip().startswith(token)), None)
        return "" if token is None else rest[: rest.index(token)] + token

    def _find_form(self) -> None:
        for self._wants_parts in (False, True, False):
            if "trial_question" in self._trial(QUESTION, ANSWER):
                break
        for self._wants_json_text, self._no_content in [*itertools.product((False, True), ("", None)), (False, "")]:  # type: ignore[assignment]
            text = self._trial(QUESTION, CALL)
            # The wrong form comes out as a Python dict, or quoted twice.
            if "trial_value" in text and "{'trial_key'" not in text and '\\"trial_key' not in text:
                break

    def _trial(self, *messages: Message, asks: bool = False) -> str:
        try:
            return self.render(list(map(self.in_its_form, messages)), {}, asks)
        except Exception:  # A template can raise anything.
            return ""


def _with_json_text(call: Any) -> Any:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or isinstance(function.get("arguments"), str):
        return call
    return call | {"function": function | {"arguments": json.dumps(function.get("arguments"), ensure_ascii=False)}}
