"""A real tokenizer, whose template has no generation tags and prints the date."""

import pytest
import transformers

import sennit
from data_cases import chat, corpus_of, epoch, learned, texts, write
from sennit.train.target import can_pack

pytestmark = pytest.mark.slow
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_answers_and_date(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    path = write(tmp_path / "a.jsonl", [{"messages": chat("Hi", "Héllo 🙂", "Two lines?", "One\nTwo")}])
    batch = epoch(corpus_of(path, tmp_path, tokenizer))
    assert learned(batch, tokenizer) == ["Héllo 🙂<|end_of_text|>One\nTwo<|end_of_text|>"]
    assert "January 01, 2025" in texts(batch, tokenizer)[0]


def test_a_long_text_has_the_tokens_that_it_has_in_one_piece(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    text = "".join(f"Line {number}:  it's here.\n\n    And more\n" for number in range(6000))
    batch = epoch(corpus_of(write(tmp_path / "a.txt", text), tmp_path, tokenizer, seq_len=10**6))
    assert batch["input_ids"][0].tolist() == [*tokenizer(text)["input_ids"], tokenizer.eos_token_id]


def test_granite_separates_documents():
    assert can_pack(sennit.open_model(GRANITE))
