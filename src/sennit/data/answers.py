"""Turns a chat into documents, in which each answer follows the very prompt that inference would give it.

An answer is what the template adds to that prompt, up to the token at which generation stops. So no template needs
generation tags.
"""

import os
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from sennit.data.columns import Chat
from sennit.data.dropped import END_OF_THINK, ESSENTIAL, THINK, dropped_from, has_all
from sennit.data.image_parts import PLACE
from sennit.data.messages import REASONING, Message, has_weight, is_answer
from sennit.data.notes import Notes
from sennit.data.template import ChatTemplate, Spans
from sennit.errors import DataError

MARK = "SennitMark7f3a"
PIECES = re.compile(r"<[^<>\s]*>|\w+|.", re.DOTALL)
"""Two texts are compared piece by piece, so that they never part inside a tag or a word."""


class Document(NamedTuple):
    where: str
    text: str
    spans: Spans
    """The characters to learn."""
    is_templated: bool = True
    """A template writes the special tokens itself."""
    images: tuple[Any, ...] = ()


class Answer(NamedTuple):
    text: str
    start: int
    """Where the prompt ends."""
    spans: Spans


class Labeller:
    def __init__(self, tokenizer: Any, stop_tokens: Collection[str], notes: Notes) -> None:
        """`stop_tokens` are those at which the model's generation stops now."""
        self._tokenizer, self._notes, self._end = tokenizer, notes, tokenizer.eos_token
        self._known_stops = {*stop_tokens, self._end} - {None}
        self._templates: dict[str, ChatTemplate] = {}
        self.stops: set[str] = set()
        """The tokens that have ended an answer."""

    def documents(self, chat: Chat) -> list[Document]:
        """None if there is no answer, and one for each answer if the template rewrites earlier ones."""
        if not self._tokenizer.chat_template or chat.is_plain:
            return [self._joined(chat)]
        notes, messages = self._notes, [self._without_own_stop(message) for message in chat.messages]
        places = [place for place, message in enumerate(messages) if is_answer(message) and has_weight(message)]
        if not (places := [place for place in places if place >= max(1, chat.first_answer)]):
            notes.add("rows skipped that have no answer")
            return []
        documents, dropped, remarks, checked = list[Document](), list[str](), list[str](), 0
        try:
            template = self._template(chat)
            formed = list(map(template.in_its_form, messages))
            for place in places:
                answer = self._answer(template, chat, formed[: place + 1], remarks)
                prompt = answer.text[: answer.start]
                dropped += (part for each in messages[checked:place] for part in dropped_from(each, prompt, False))
                dropped += dropped_from(messages[place], answer.text[answer.start :], True)
                if not checked and not has_all(prompt, chat.variables.get("tools")):
                    dropped.append("tool definitions, or a part of them,")
                continues = documents and prompt.startswith(documents[-1].text[: documents[-1].spans[-1][1]])
                earlier = documents.pop().spans if continues else []
                shown = chat.images and chat.images[: sum(each["content"].count(PLACE) for each in messages[:place])]
                documents.append(Document(chat.where, answer.text, earlier + answer.spans, images=shown))
                checked = place + 1
        except DataError:
            raise
        except Exception as error:  # A template can raise anything.
            raise DataError(f"{chat.where}: the chat template refuses it ({error}). Fix or remove the row.") from None
        if (essential := [part for part in dropped if part in ESSENTIAL]) and not notes.lenient:
            notes.add(f"rows skipped whose {essential[0]} the chat template leaves out (see --chat-template)")
            return []
        notes.add_each([*(f"rows whose {part} the chat template leaves out" for part in dropped), *remarks])
        notes.add_each(_unlearned(messages, chat.first_answer, places[-1]))
        return documents

    def pair(self, chosen: Chat, rejected: Chat) -> list[Document]:
        """Both documents, or none."""
        sides = self.documents(chosen), self.documents(rejected)
        if all(len(side) == 1 for side in sides):
            return [side[0] for side in sides]
        self._notes.add("pairs skipped of which an answer is skipped, or is rendered as several documents")
        return []

    def _joined(self, chat: Chat) -> Document:
        if chat.separator is None or chat.images:
            raise DataError(
                f"{chat.where} is a chat, but the tokenizer has no chat template. Use the model's instruct version, "
                "or give --chat-template."
            )
        self._notes.add_each(f"rows whose {name!r} needs a chat template" for name in chat.variables)
        self._notes.add("answers with no token to stop at, since the tokenizer has none", self._end is None)
        prompt, completion = (self._without_own_stop(message)["content"] for message in chat.messages)
        text = prompt + chat.separator + completion + (self._end or "")
        self.stops |= {self._end} - {None}
        return Document(chat.where, text, [(len(prompt + chat.separator), len(text))], is_templated=False)

    def _without_own_stop(self, message: Message) -> Message:
        """Some data sets end each answer with the stop token, which the template would write again."""
        content = message["content"].rstrip() if message["role"] == "assistant" else ""
        stop = next((stop for stop in self._known_stops if content.endswith(stop)), None)
        return message | {"content": content.removesuffix(stop)} if stop else message

    def _template(self, chat: Chat) -> ChatTemplate:
        source = self._tokenizer.get_chat_template(tools=chat.variables.get("tools"))
        if source not in self._templates:
            added = (token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)
            special = {*added, *self._tokenizer.all_special_tokens, *self._known_stops}
            self._templates[source] = ChatTemplate(source, self._tokenizer.special_tokens_map, sorted(special - {""}))
        return self._templates[source]

    def _answer(self, template: ChatTemplate, chat: Chat, formed: list[Message], remarks: list[str]) -> Answer:
        """The last of `formed`, after its prompt."""
        place, variables = len(formed) - 1, chat.variables
        message = chat.messages[place]
        prompt, rendered = template.render(formed[:-1], variables, True), template.render(formed, variables, False)
        if not rendered.startswith(prompt) and not {"enable_thinking", "thinking"} & variables.keys():
            # The prompt may be that of the other mode of a model that can answer with or without reasoning.
            thinks = REASONING[0] in message or END_OF_THINK in message["content"]
            mode = variables | {"enable_thinking": thinks, "thinking": thinks}
            in_mode = template.render(formed[:-1], mode, True), template.render(formed, mode, False)
            if in_mode[1].startswith(in_mode[0]):
                (prompt, rendered), variables = in_mode, mode
                remarks.append(f"rows learned as the template asks for them with enable_thinking={thinks}")
        text = rendered if rendered.startswith(prompt) else prompt + _own_text(template, chat, place)
        if prompt.rstrip().endswith(THINK) and END_OF_THINK not in text[len(prompt) :]:
            remarks.append(f"rows with an answer that never closes the {THINK} which the template's prompt opens")
        shift = len(text) - len(rendered)
        # Text before the answer differs from the rendered one's if it has been shifted.
        least = len(prompt) if text is not rendered else 0
        tagged = [(max(least, a + shift), b + shift) for a, b in template.tagged_spans(formed, variables)]
        following = chat.messages[place + 1]["role"] if chat.messages[place + 1 :] else None
        text, stop = self._ended(template, text, len(prompt), "tool_calls" in message or following == "tool", remarks)
        spans = [(start, min(end, len(text))) for start, end in tagged if end > len(prompt)] or [(len(prompt), stop[1])]
        return Answer(text, len(prompt), spans if spans[-1][1] >= stop[1] else [*spans, stop])

    def _ended(
        self, template: ChatTemplate, text: str, start: int, calls_tool: bool, remarks: list[str]
    ) -> tuple[str, tuple[int, int]]:
        """The text with a token that stops generation, and that token's place."""
        opener, text = template.opener(calls_tool), text.removesuffix(template.epilogue)
        if not (closing := template.closing_tokens(text, start) if opener is None else []):
            ending = opener or self._end or ""
            text = text[:start] + text[start:].rstrip() + ending
            closing = [(len(text) - len(ending.lstrip()), len(text))]
        stop = next((span for span in closing if text[slice(*span)] in self._known_stops), closing[-1])
        if token := text[slice(*stop)]:
            self.stops.add(token)
        else:
            remarks.append("answers with no token to stop at, since the tokenizer has none")
        return text, stop


def _own_text(template: ChatTemplate, chat: Chat, place: int) -> str:
    """An answer as rendered, where the whole chat does not start with its prompt.

    The template may write earlier messages otherwise once the answer follows, as gpt-oss drops a tool call's reasoning.
    Or the prompt may end in an opening that the answer lacks. So the two are compared after the last message before it.
    """
    *earlier, previous, answer = chat.messages[: place + 1]
    marked = list(map(template.in_its_form, [*earlier, previous | {"content": previous["content"] + MARK}, answer]))
    texts = template.render(marked[:-1], chat.variables, True), template.render(marked, chat.variables, False)
    if not all(MARK in text for text in texts):
        # That message is left out, which is counted.
        texts = tuple(text.replace(MARK, "") for text in texts)  # type: ignore[assignment]
    asked, answered = (PIECES.findall(text.rpartition(MARK)[2]) for text in texts)
    return "".join(answered[len(os.path.commonprefix([asked, answered])) :])


def _unlearned(messages: list[Message], first_answer: int, last_answer: int) -> Iterator[str]:
    for place, message in enumerate(messages):
        if place > last_answer:
            yield "rows with unused messages after the last answer"
        elif message["role"] != "assistant" or place < first_answer:
            continue
        elif not has_weight(message):
            yield "rows with an answer of weight 0, which is read but not learned"
        elif not is_answer(message):
            yield "rows with an empty answer, which is not learned"
        elif place == 0:
            yield "rows that start with an answer, which is read but not learned"
