"""Labels under real chat templates, and exports that stop."""

import json
import shutil

import pytest
import torch
import transformers

from data_cases import TEMPLATE, byte_tokenizer, chat, corpus_of, epoch, learned, texts, write
from sennit.cli import main
from sennit.data.summary import summary
from sennit.errors import DataError
from sennit.train.demo import write_untrained_model
from template_cases import CALL, CHATS, DATE, ORIGINALS, TOOLS, answers_learned, judge, said, source_of, tokenizer_for


def prepared(folder, name, *rows, **options):
    tokenizer = tokenizer_for(name)
    return corpus_of(write(folder / "a.jsonl", list(rows)), folder, tokenizer, seq_len=4096, **options), tokenizer


@pytest.mark.parametrize("name", ORIGINALS)
def test_labels_equal_the_oracles_or_the_row_is_named(tmp_path, name):
    results = {kind: judge(name, kind, tmp_path) for kind in CHATS}
    assert all(results[kind].startswith("equal") for kind in ("plain", "multi-turn", "reasoning"))


def test_gpt_oss_with_reasoning_a_call_its_result_and_an_answer(tmp_path):
    question, call, result, answer = CHATS["tools"]["messages"]
    messages = [question, call | {"thinking": "Look it up."}, result, answer | {"thinking": "Now I know."}]
    (_, first), (before, second) = answers_learned(*prepared(tmp_path, "gptoss", {"messages": messages}))
    assert first.startswith("<|channel|>analysis<|message|>Look it up.") and first.endswith('"Paris"}<|call|>')
    assert second == (
        "<|channel|>analysis<|message|>Now I know.<|end|>"
        "<|start|>assistant<|channel|>final<|message|>Answer one.<|return|>"
    )
    assert "Look it up." in before and before.endswith('"Result: sunny"<|end|><|start|>assistant')


@pytest.mark.parametrize(
    ("name", "message", "part"),
    [
        ("smollm2", said("assistant", None, tool_calls=[CALL]), "tool calls"),
        ("lfm2", said("assistant", None, tool_calls=[CALL]), "tool calls"),
        ("deepseekv3", said("assistant", "<think>Hmm.</think>Yes."), "<think> text"),
    ],
)
def test_an_answer_that_the_template_cuts_is_not_learned(tmp_path, name, message, part):
    row, cause = {"messages": [said("user", "Well?"), message]}, f"whose {part} the chat template leaves out"
    mix, tokenizer = prepared(tmp_path, name, row, CHATS["plain"])
    assert f"Rows skipped {cause}" in summary(mix) and "Well?" not in str(texts(epoch(mix), tokenizer))
    with pytest.raises(DataError, match=cause):
        prepared(tmp_path, name, row)


@pytest.mark.sweep(8)
@pytest.mark.parametrize("name", ["deepseekv3", "glm4moe", "gptoss", "qwen3", *ORIGINALS])
def test_arguments_as_text_give_the_tokens_of_an_object(tmp_path, name):
    def outcome(call):
        messages = [
            each | {"tool_calls": [call]} if "tool_calls" in each else each for each in CHATS["tools"]["messages"]
        ]
        try:
            return prepared(tmp_path, name, {"messages": messages, "tools": TOOLS})[0].fingerprint
        except DataError as error:
            return str(error)

    as_text = {"name": "get_weather", "arguments": '{"city":"Paris"}'}
    assert outcome(CALL) == outcome(CALL | {"function": as_text}) == outcome({"id": CALL["id"], **as_text})


def test_an_answer_of_weight_0_is_read_but_not_learned(tmp_path):
    messages = chat("a", "bad", "c", "good")
    messages[1]["weight"], messages[3]["weight"] = 0, 1
    mix = corpus_of(write(tmp_path / "a.jsonl", [{"messages": messages}]), tmp_path)
    assert learned(epoch(mix)) == ["good<e>"] and "bad" in texts(epoch(mix))[0] and "weight 0" in summary(mix)
    messages[1]["weight"] = 0.5
    with pytest.raises(DataError, match="message 2 has the weight 0.5"):
        corpus_of(write(tmp_path / "a.jsonl", [{"messages": messages}]), tmp_path)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("(a remark){% generation %}{{ m.content }}{% endgeneration %}<e>", "b<e>d<e>"),
        ("{% generation %}{{ m.content }}<e> {% endgeneration %}", "b<e> "),
        ("{{ m.content }}", "b<e>"),
    ],
    ids=["tags", "tags past the stop", "no end"],
)
def test_generation_tags_are_honoured_and_an_answer_always_ends(tmp_path, body, expected):
    template = TEMPLATE.replace(
        "{{ m.content }}<e>", "{% if m.role == 'user' %}{{ m.content }}{% else %}BODY{% endif %}"
    )
    tokenizer = byte_tokenizer(template.replace("BODY", body))
    messages = chat("a", "b", "c", "d")[: 2 * expected.count("<e>")]
    assert learned(epoch(corpus_of(write(tmp_path / "a.jsonl", [{"messages": messages}]), tmp_path, tokenizer))) == [
        expected
    ]


@pytest.mark.parametrize(
    ("name", "base"), [(name, False) for name in ("glm4moe", "qwen3", "gptoss", "deepseekv3", "gemma3", "llama3_1")]
    + [("smollm2", True)],
)  # fmt: skip
@pytest.mark.sweep(12)
def test_a_tiny_model_learns_two_chats_by_heart_and_its_export_stops(tmp_path, name, base):
    """The model stops only at its end of text. The `base` model has no template, and gets one from a file."""
    tokenizer, chats = tokenizer_for(name), [chat("Knot?", "A bowline."), chat("Rope?", "Hemp.")]
    source = "{% macro strftime_now(f) %}" + DATE + "{% endmacro %}\n" + source_of(name)
    sizes = {"hidden_size": 48, "moe_intermediate_size": 32, "num_experts": 2, "max_position_embeddings": 512}
    write_untrained_model(tmp_path / "m", vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    tokenizer.chat_template = None if base else source
    tokenizer.save_pretrained(tmp_path / "m")
    flags = ["--steps", "150", "--batch", "2", "--lr", "1e-2", "--no-packing", "--balance", "none", "--from-scratch"]
    flags += ["--chat-template", str(write(tmp_path / "t.jinja", "\ufeff" + source))] * base
    data, run = write(tmp_path / "a.jsonl", [{"messages": each} for each in chats]), tmp_path / "run"
    assert main(["train", str(tmp_path / "m"), str(data), f"--out={run}", f"--cache-dir={tmp_path}/c", *flags]) == 0
    assert main(["export", str(run), str(tmp_path / "again")]) == 0
    shutil.rmtree(tmp_path / "m")

    for folder in (run / "model", tmp_path / "again"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, output_router_logits=False)
        assert tokenizer.eos_token_id in torch.tensor(model.generation_config.eos_token_id)
        for question, answer in chats:
            prompt = tokenizer.apply_chat_template([question], add_generation_prompt=True, return_tensors="pt")
            new = model.generate(**prompt, max_new_tokens=60, do_sample=False)[0, prompt["input_ids"].shape[1] :]
            assert len(new) < 60 and tokenizer.decode(new[:-1]).endswith(answer["content"])
    assert json.loads((run / "model/sennit.json").read_text())["step"] == 150
