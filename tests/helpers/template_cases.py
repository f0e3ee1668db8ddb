"""Real chat templates from the trl package, chats of four kinds, and an oracle for their labels.

The oracle shares no code with Sennit: it is transformers' own rendering, and trl's twin of each template, whose
generation tags enclose what an answer is.
"""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from transformers.utils.chat_template_utils import render_jinja_template

from data_cases import byte_tokenizer, corpus_of, write
from sennit.data.summary import rows_of
from sennit.errors import DataError

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
ORIGINALS = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
SPECIAL = re.compile(r"<[|｜][^<>\s'\"+{}]+[|｜]>|<\|\w+>|<\w+\|>|<(?:start|end)_of_\w+>|</s>|</assistant>|\[/?INST\]")
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_weather",
            "description": "Tells the weather.",
            "parameters": {
                "type": "object",
                "properties": {"city": {"type": "string", "description": "Its name."}},
                "required": ["city"],
            },
        },
    }
]
CALL = {"id": "call00001", "type": "function", "function": {"name": "get_weather", "arguments": {"city": "Paris"}}}


def said(role, content, **others):
    return {"role": role, "content": content, **others}


CHATS = {
    "plain": {"messages": [said("user", "Question one?"), said("assistant", "Answer one.")]},
    "multi-turn": {
        "messages": [
            *(said("user", "Question one?"), said("assistant", "Answer one.")),
            *(said("user", "Question two?"), said("assistant", "Answer two.")),
        ]
    },
    "reasoning": {
        "messages": [
            *(said("user", "Question one?"), said("assistant", "Answer one.", reasoning_content="Thought one.")),
            *(said("user", "Question two?"), said("assistant", "Answer two.", reasoning_content="Thought two.")),
        ]
    },
    "tools": {
        "messages": [
            said("user", "Question one?"),
            said("assistant", "", tool_calls=[CALL]),
            said("tool", "Result: sunny", name="get_weather", tool_call_id="call00001"),
            said("assistant", "Answer one."),
        ],
        "tools": TOOLS,
    },
}


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def tokenizer_for(name):
    """Bytes, and what looks like a special token in the template."""
    source = source_of(name)
    tokens = sorted(set(SPECIAL.findall(source)) | {"<|user|>", "<|assistant|>"})
    eos = "<｜end▁of▁sentence｜>" if "<｜end▁of▁sentence｜>" in source else "<eos>"
    return byte_tokenizer(source, bos_token="<bos>", eos_token=eos, extra_special_tokens=tokens)


@cache
def twins_of(name):
    """A revision may share its twin with another of its family."""
    family = re.match(r"[a-z]+", name)[0]
    paths = sorted(FOLDER.glob(f"{family}*_training.jinja"), key=lambda path: path.stem != f"{name}_training")
    return [path.read_text() for path in paths]


def rendered(source, tokenizer, messages, tools, **keywords):
    """The text and its tagged spans, in the first form of the messages in which the template writes them all."""
    aliased = [
        each | {"thinking": each["reasoning_content"]} if "reasoning_content" in each else each for each in messages
    ]
    as_text = {**CALL, "function": {**CALL["function"], "arguments": '{"city": "Paris"}'}}
    with_text = [each | {"tool_calls": [as_text]} if "tool_calls" in each else each for each in aliased]
    with_null = [each | {"content": None} if "tool_calls" in each else each for each in with_text]
    in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in aliased]
    source, found = "{% macro strftime_now(f) %}" + DATE + "{% endmacro %}\n" + source, []
    for form in (aliased, with_text, with_null, in_parts):
        try:
            (text,), spans = render_jinja_template(
                [form], tools, chat_template=source, **tokenizer.special_tokens_map, **keywords
            )
        except Exception:
            continue
        wanted = [each["content"] or "Paris" for each in messages]
        found.append((sum(word not in text for word in wanted), len(found), text, spans and spans[0]))
    return (*min(found)[2:], min(found)[0] == 0) if found else (None, None, False)


DATE = (
    "{{ f | replace('%Y', '2025') | replace('%m', '01') | replace('%d', '01') | replace('%b', 'Jan')"
    " | replace('%B', 'January') | replace('%A', 'Wednesday') | replace('%-d', '1') }}"
)
MODES = {}, {"enable_thinking": False, "thinking": False}, {"enable_thinking": True, "thinking": True}


def answers_learned(mix, tokenizer):
    """Each run of learned tokens, after all that comes before it in its document."""
    for row in rows_of(mix.parts[0].corpus, tokenizer):
        for place, (text, is_learned) in enumerate(row):
            if is_learned:
                yield "".join(earlier for earlier, _ in row[:place]), text


def judge(name, kind, folder):
    """What becomes of this chat under this template. It fails on labels that are wrong, or loss without a word."""
    tokenizer, row = tokenizer_for(name), CHATS[kind]
    messages, tools, source = row["messages"], row.get("tools"), source_of(name)
    try:
        mix = corpus_of(write(folder / f"{kind}.jsonl", [row]), folder, tokenizer, seq_len=2**14, packing=False)
    except DataError as error:
        assert not rendered(source, tokenizer, messages, tools)[2], "The template renders it whole."
        assert "the chat template refuses it" in str(error) or "tool calls the chat template leaves out" in str(error)
        return "refused" if "refuses" in str(error) else "skipped"
    notes, stops = " ".join(mix.parts[0].corpus.facts["notes"]), mix.parts[0].corpus.facts["stop_ids"]
    stops, oracles = tuple(tokenizer.convert_ids_to_tokens(stops)), set()
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    for place, (before, text) in zip(places, answers_learned(mix, tokenizer), strict=True):
        message, others = messages[place], messages[:place] + messages[place + 1 :]
        assert (message["content"] or "Paris") in text and text.rstrip().endswith(stops)
        assert not any(other["content"] in text for other in others if other["content"])
        assert message.get("reasoning_content", "") in text or "whose reasoning the chat template leaves out" in notes
        oracles.add(_check_answer(name, tokenizer, messages[: place + 1], tools, before, text, stops))
    dropped = ", without its reasoning" * ("whose reasoning" in notes) + ", without the tools' definitions" * (
        "tool definitions" in notes
    )
    oracle = next(each for each in ("rendering", "twin and a lead", "twin") if each in oracles)
    return f"equal to the {oracle}{dropped}"


def _check_answer(name, tokenizer, messages, tools, before, text, stops):
    source = source_of(name)
    has_tags = "endgeneration" in source
    for mode in MODES:
        prompt = rendered(source, tokenizer, messages[:-1], tools, add_generation_prompt=True, **mode)[0]
        if before == prompt or (has_tags and (before + text).startswith(prompt)):
            break
    else:
        raise AssertionError(f"Inference never gives this prompt: {before!r}")
    whole = rendered(source, tokenizer, messages, tools, **mode)[0]
    # A twin cannot tag the next turn's opener, at which GLM stops.
    core = next(text.rstrip().removesuffix(stop) for stop in stops if text.rstrip().endswith(stop))
    assert core in whole
    for twin in [source] if has_tags else twins_of(name):
        same, spans, _ = rendered(twin, tokenizer, messages, tools, return_assistant_tokens_mask=True, **mode)
        if same == whole and spans:
            # A twin may tag an answer in several runs, and go on past the token at which generation stops.
            earlier = max(whole.rfind(each["content"] or "Paris") for each in messages[:-1])
            tagged = "".join(whole[start:end] for start, end in spans if start > earlier)
            stop = text.rstrip().removeprefix(core)
            tagged = tagged.partition(stop)[0]
            # Some twins leave out a newline or a header that the prompt lacks, and so the model has to produce.
            assert core.endswith(tagged) and core.removesuffix(tagged) in ("", "\n", "<|turn>model\n"), (text, tagged)
            return "twin" if core == tagged else "twin and a lead"
    return "rendering"
