"""Turns an example into tokens, and marks the ones to learn."""

import os
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import numpy as np

from sennit.data.columns import Chat, Text
from sennit.errors import DataError

# A token is stored as 32 bits: its id, and these two marks.
LEARNED, STARTS = 1 << 31, 1 << 30
ID = STARTS - 1
# Some templates print the date, and a run that resumes tomorrow needs the same tokens.
FIXED_DATE = (
    "{% macro strftime_now(format) %}{{ format"
    + "".join(f" | replace('%{code}', '{datetime(2025, 1, 1):%{code}}')" for code in "aAbBdFHIjmMpSTyY")
    + " | replace('%-d', '1') | replace('%-m', '1') }}{% endmacro %}\n"
)

Spans = list[tuple[int, int]]


class Encoder:
    def __init__(self, tokenizer: Any, vocabulary: int) -> None:
        self._tokenizer, self._vocabulary = tokenizer, vocabulary

    def text(self, part: Text) -> np.ndarray:
        ids = self._tokenizer(part.text, add_special_tokens=part.starts, verbose=False)["input_ids"]
        end = self._tokenizer.eos_token_id
        if part.starts and not part.ends and ids[-1:] == [end]:
            ids.pop()
        if part.ends and end is not None and ids and ids[-1] != end:
            ids.append(end)
        return self._marked(ids, np.ones(len(ids), bool), part.starts, part.where)

    def chat(self, chat: Chat) -> Iterator[np.ndarray]:
        """No document if there is no answer, and one for each answer if the template rewrites earlier ones."""
        is_templated = bool(self._tokenizer.chat_template)
        if not getattr(self._tokenizer, "is_fast", False):
            raise DataError(f"{chat.where}: finding the answers' tokens needs a tokenizer with a tokenizer.json.")
        for text, spans in self._rendered(chat) if is_templated else self._joined(chat):
            encoded = self._tokenizer(
                text, add_special_tokens=not is_templated, return_offsets_mapping=True, verbose=False
            )
            starts, stops = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
            learned = np.any([(stops > start) & (starts < stop) for start, stop in spans], axis=0)
            yield self._marked(encoded["input_ids"], learned, True, chat.where)

    def _joined(self, chat: Chat) -> list[tuple[str, Spans]]:
        if not chat.is_pair:
            raise DataError(
                f"{chat.where} is a chat, but the tokenizer has no chat template. Use the model's instruct version, "
                "or put a chat_template.jinja in its folder."
            )
        prompt, completion = (message["content"] for message in chat.messages)
        text = prompt + completion + (self._tokenizer.eos_token or "")
        return [(text, [(len(prompt), len(text))])]

    def _rendered(self, chat: Chat) -> list[tuple[str, Spans]]:
        """An answer is what the template adds to the prompt that asks for it. So no template needs tags."""
        documents: list[tuple[str, Spans]] = []
        for place in range(max(1, chat.first_answer), len(chat.messages)):
            message = chat.messages[place]
            if message["role"] != "assistant" or not (message["content"].strip() or message.get("tool_calls")):
                continue
            prompt, text = self._render(chat, place, True), self._render(chat, place + 1, False)
            # A prompt may end in an opening, such as <think>, that the given answer does not have.
            start = len(prompt if text.startswith(prompt) else os.path.commonprefix([prompt, text]))
            stop, question = len(text.rstrip()), chat.messages[place - 1]["content"].strip()
            if start >= stop or (start < len(prompt) and question not in text[:start]):
                raise DataError(
                    f"{chat.where}: cannot tell where the chat template puts message {place + 1}. "
                    "Use a template that writes an answer after its prompt."
                )
            earlier = documents.pop()[1] if documents and text.startswith(documents[-1][0]) else []
            documents.append((text, [*earlier, (start, stop)]))
        return documents

    def _render(self, chat: Chat, messages: int, asks: bool) -> str:
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages[:messages],
                tools=chat.tools,
                add_generation_prompt=asks,
                tokenize=False,
                chat_template=FIXED_DATE + self._tokenizer.get_chat_template(tools=chat.tools),
            )
        except Exception as error:  # A template can raise anything.
            raise DataError(f"{chat.where}: the chat template refuses it ({error}). Fix or remove the row.") from None

    def _marked(self, ids: list[int], learned: np.ndarray, starts: bool, where: str) -> np.ndarray:
        if not ids:
            raise DataError(f"The model's tokenizer finds no tokens in {where}. Check that it suits this text.")
        if (largest := max(ids)) >= self._vocabulary:
            raise DataError(
                f"{where} has token id {largest} ({self._tokenizer.decode([largest])!r}), past the model's vocabulary "
                f"of {self._vocabulary}. Use the model's own tokenizer, or resize the model's embeddings."
            )
        tokens = np.array(ids, np.uint32)
        tokens[learned] |= LEARNED
        if starts:
            tokens[0] = ids[0] | STARTS
        return tokens
