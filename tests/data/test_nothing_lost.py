"""Whatever a row holds is in the tokens or in a note, and the format makes no difference."""

import copy
import csv
import json

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from data_cases import TEMPLATE, byte_tokenizer, chat, corpus_of, epoch, learned, texts, write
from sennit.data.summary import summary
from sennit.errors import DataError
from template_cases import CALL, CHATS, TOOLS, said, tokenizer_for

TOKENIZERS = {name: tokenizer_for(name) for name in ("qwen3", "gptoss", "glm4moe", "smollm2", "deepseekv3", "gemma4")}
ROWS = [
    {"text": "Words.", "id": "r1", "system": "Be brief."},
    {"prompt": "Asked?", "completion": "Answered.", "system": "Be brief.", "meta": {"source": "web"}},
    {"instruction": "Do it.", "input": "With this.", "output": "Done.", "history": [["Hello there", "Good day"]]},
    {"conversations": [{"from": "human", "value": "Asked?"}, {"from": "gpt", "value": "Answered.", "mood": "calm"}]},
    {"prompt": [said("assistant", "Welcome."), said("user", "Asked?")], "completion": [said("assistant", "Answered.")]},
    {
        "messages": [
            said("system", "Be brief."),
            said("user", [{"type": "text", "text": "Asked?", "cache": "yes"}], name="Ann"),
            said("assistant", "<think>Pondered.</think>Answered."),
            said("user", "Thanks."),
        ],
        "system": "Be long.",
    },
    *CHATS.values(),
]


def places(value, path=()):
    """Of every string that is the user's own, and not a role or a type."""
    if isinstance(value, str):
        yield path
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        if key not in ("role", "from", "type"):
            yield from places(inner, (*path, key))


@settings(max_examples=250)
@given(st.sampled_from(sorted(TOKENIZERS)), st.sampled_from([(row, path) for row in ROWS for path in places(row)]))
def test_a_marker_in_any_field_ends_up_in_the_tokens_or_in_a_note_that_names_it(tmp_path_factory, name, case):
    folder, row, path = tmp_path_factory.mktemp("marker"), copy.deepcopy(case[0]), case[1]
    holder = row
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] += "MARKER"
    try:
        mix = corpus_of(write(folder / "a.jsonl", [row]), folder, TOKENIZERS[name], seq_len=4096)
    except DataError as error:
        assert "Rows skipped whose" in str(error) or "the chat template refuses it" in str(error)
        return
    if "MARKER" not in str(texts(epoch(mix), TOKENIZERS[name])):
        names = {"tools": "tool definitions", "reasoning_content": "reasoning", "content": "after the last answer"}
        keys = [key for key in path if isinstance(key, str)]
        assert any(names.get(key, repr(key)) in summary(mix) for key in (keys[0], keys[-1]))


def test_every_format_gives_the_same_tokens(tmp_path):
    other = CALL | {"function": {"name": "get_time", "arguments": {"zone": "CET"}}}
    rows = [
        {
            "prompt": [said("user", "Weather?")],
            "completion": [said("assistant", None, tool_calls=[CALL])],
            "tools": TOOLS,
        },
        {
            "prompt": [said("user", "Time?")],
            "completion": [said("assistant", "Wait.", tool_calls=[other])],
            "tools": None,
        },
        {"prompt": chat("Why?"), "completion": [said("assistant", "007", reasoning_content="NA")], "tools": None},
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    datasets.Dataset(pyarrow.Table.from_pylist(rows)).save_to_disk(tmp_path / "saved")
    for name, separator in (("a.csv", ","), ("a.tsv", "\t")):
        with (tmp_path / name).open("w", newline="") as file:
            table = csv.writer(file, delimiter=separator)
            table.writerows([rows[0], *([json.dumps(cell) if cell else "" for cell in row.values()] for row in rows)])
    sources = write(tmp_path / "a.jsonl", rows).name, "a.parquet", "saved", "a.csv", "a.tsv"
    mixes = [corpus_of(tmp_path / name, tmp_path, TOKENIZERS["qwen3"], seq_len=4096) for name in sources]
    assert (
        len({mix.fingerprint for mix in mixes}) == 1
        and '{"zone": "CET"}' in texts(epoch(mixes[0]), TOKENIZERS["qwen3"])[0]
    )


ALPACA = [{"instruction": "Add.", "input": "2 2", "output": 4}, {"instruction": "Greet.", "input": "", "output": "Hi"}]


@pytest.mark.parametrize("options", [{}, {"prompt_column": "instruction", "completion_column": "output"}])
def test_alpaca(tmp_path, options):
    path = write(tmp_path / "a.json", json.dumps([row | {"text": "Below is a task."} for row in ALPACA]))
    mix = corpus_of(path, tmp_path, **options)
    assert texts(epoch(mix)) == ["[user]Add.\n\n2 2<e>\n[assistant]4<e>\n[user]Greet.<e>\n[assistant]Hi<e>\n"]
    assert "unused column 'text': 2" in summary(mix)
    assert texts(epoch(corpus_of(path, tmp_path, byte_tokenizer(None), **options)))[0].startswith("Add.\n\n2 2\n\n4<e>")


def test_a_folders_other_files_are_listed_and_its_validation_split_is_measured_on(tmp_path):
    others = "_extra.jsonl", "blood-test-questions.jsonl", "dev_tools_faq.jsonl", "sheet.xlsx"
    for name in ("a.jsonl", "validation-00000-of-00001.jsonl", *others):
        write(tmp_path / "set" / name, [{"text": name[:5]}])
    mix = corpus_of(tmp_path / "set", tmp_path)
    assert f"Files left out: {', '.join(others)}." in summary(mix) and "Nothing was" not in summary(mix).splitlines()[0]
    assert texts(epoch(mix)) == ["a.jso<e>"] and list(map(texts, mix.held_out_batches(4))) == [["valid<e>"]]
    write(tmp_path / "set/validation-00000-of-00001.jsonl", "{")
    assert "The validation split is left out: " in summary(mix := corpus_of(tmp_path / "set", tmp_path))
    assert not mix.has_held_out


def test_a_saved_data_set_with_splits(tmp_path):
    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in ("train", "validation", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    mix = corpus_of(tmp_path / "saved", tmp_path)
    assert list(map(texts, mix.held_out_batches(4))) == [["validation<e>"]] and "Splits left out: test." in summary(mix)
    mix = corpus_of(write(tmp_path / "a.txt", "Words"), tmp_path, eval_data=str(tmp_path / "saved"))
    assert (texts(epoch(mix)), list(map(texts, mix.held_out_batches(4)))) == (["Words<e>"], [["validation<e>"]])


def test_a_text_file_with_named_columns_is_a_table(tmp_path):
    path = write(tmp_path / "a.txt", "prompt\tcompletion\nOne, two?\tThree\n")
    assert learned(epoch(corpus_of(path, tmp_path, prompt_column="prompt"))) == ["Three<e>"]
    assert "start like a table" in summary(corpus_of(path, tmp_path))


def test_stray_quotes_merge_no_rows_in_silence(tmp_path):
    typed = 'prompt\tcompletion\nQuote?\t"To be\nSum?\t4\nLength?\t5"\n'
    with pytest.raises(DataError, match="line 2 starts a quoted cell that runs over 3 lines"):
        corpus_of(write(tmp_path / "a.tsv", typed), tmp_path)
    assert "stray quotes" in summary(corpus_of(write(tmp_path / "a.csv", typed.replace("\t", ",")), tmp_path))


class PythonTokenizer(transformers.PreTrainedTokenizer):
    """Has no tokenizer.json, and so no offsets."""

    vocab_size = 128

    def get_vocab(self):
        return {chr(number): number for number in range(128)} | self.added_tokens_encoder

    def _tokenize(self, text):
        return list(text)

    def _convert_token_to_id(self, token):
        return ord(token)

    def _convert_id_to_token(self, index):
        return chr(index)


def test_a_tokenizer_without_offsets(tmp_path):
    tokenizer = PythonTokenizer(eos_token="<e>", chat_template=TEMPLATE)
    batch = epoch(
        corpus_of(write(tmp_path / "a.jsonl", [{"messages": chat("a", "bc", "d", "e")}]), tmp_path, tokenizer)
    )
    assert tokenizer.convert_ids_to_tokens(batch["labels"][batch["labels"] >= 0].tolist()) == [*"bc", "<e>", "e", "<e>"]


def merging_tokenizer(template):
    """It has a token for two newlines, and puts <s> and <e> around a text."""
    vocabulary = {token: number for number, token in enumerate(["<s>", "<e>", "\n", "\n\n", "a", "b"])}
    backend = Tokenizer(models.BPE(vocabulary, [("\n", "\n")]))
    backend.pre_tokenizer = pre_tokenizers.Split("a", "isolated")
    backend.post_processor = processors.TemplateProcessing("<s> $A <e>", special_tokens=[("<s>", 0), ("<e>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<e>", chat_template=template
    )


JOINING = "<s>{% for m in messages %}{{ m.content }}{{ '<e>' if m.role == 'assistant' else '\\n' }}{% endfor %}"


@pytest.mark.parametrize(
    ("template", "row", "ids", "labels"),
    [
        (None, {"text": "a"}, [0, 4, 1], 2),
        (None, {"text": "<s>a<e>"}, [0, 4, 1], 2),
        (None, {"prompt": "<s>a", "completion": "b<e>"}, [0, 4, 5, 1], 2),
        (JOINING, {"prompt": "a", "completion": "b<e>"}, [0, 4, 2, 5, 1], 2),
        (JOINING, {"prompt": "a", "completion": "\nb"}, [0, 4, 2, 2, 5, 1], 3),
    ],
)
def test_special_tokens_come_once_and_no_token_spans_an_answers_start(tmp_path, template, row, ids, labels):
    batch = epoch(corpus_of(write(tmp_path / "a.jsonl", [row]), tmp_path, merging_tokenizer(template)))
    assert batch["input_ids"].tolist() == [ids] and batch["labels"][batch["labels"] >= 0].tolist() == ids[-labels:]
