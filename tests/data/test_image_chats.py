"""Chats with images give the batches that the model's own processor gives, and bad ones stop the run with the row."""

import base64
import json
import os
import shutil

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from data_cases import byte_tokenizer, chat, learned, write
from families import if_installed, tiny_model
from image_cases import multimodal_model
from runs import column, command
from sennit.cli import main
from sennit.data.mix import prepare
from sennit.data.options import DataOptions
from sennit.errors import DataError, ModelError
from sennit.train.processor import open_processor
from sennit.train.target import open_target

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else 'PLACE' }}{% endfor %}{% endif %}<e>\n"
    "{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
TOKENS = {"image_token": "<i>", "boi_token": "<b>", "eoi_token": "</b>", "boa_token": "<a>", "eoa_token": "</a>"}
QWEN = {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": "Qwen3VLProcessor", "merge_size": 2}
GEMMA = {"image_processor_type": "Gemma4ImageProcessor", "processor_class": "Gemma4Processor"}
FAMILIES = {
    "qwen3_vl_moe": ("<b><i></b>", QWEN | {"size": {"shortest_edge": 16, "longest_edge": 256}}),
    "gemma4": ("<i>", GEMMA | {"pooling_kernel_size": 2, "max_soft_tokens": 70}),
}


def asking(*parts, answer="Red."):
    return chat([{"type": "text", "text": part} if isinstance(part, str) else part for part in parts], answer)


def image(name):
    return {"type": "image", "image": name}


ROWS = [
    {"messages": asking(image("a.png"), "What?")},
    {"messages": chat("Hi", "Hello")},
    {"messages": asking("See", image("b.png"), answer="One.") + asking(image("a.png"), image("b.png"), answer="Two.")},
]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for name, size in (("a.png", (8, 12, 3)), ("b.png", (12, 4, 3))):
        Image.fromarray(random.integers(0, 255, size, np.uint8)).save(folder / name)
    write(folder / "chats.jsonl", ROWS)
    return folder


def model_in(inputs, family):
    place, settings = FAMILIES[family]
    tokenizer = byte_tokenizer(TEMPLATE.replace("PLACE", place), pad_token="<p>", extra_special_tokens=TOKENS)
    model = multimodal_model(family, vocabulary=272, image_token=tokenizer.image_token_id)
    if not (inputs / family).exists():
        model.save_pretrained(inputs / family)
        tokenizer.save_pretrained(inputs / family)
        write(inputs / family / "preprocessor_config.json", json.dumps(settings | {"patch_size": 2}))
    return model


@pytest.fixture(scope="module")
def target(inputs):
    return open_target(model_in(inputs, "qwen3_vl_moe"), str(inputs / "qwen3_vl_moe"), None, False, None, 400)


def mix_of(source, target):
    return prepare(str(source), target, DataOptions(cache_dir=source.parent / ".cache"), seed=0)


def in_order(mix):
    corpus = mix.parts[0].corpus
    return mix.batch_of([(corpus, number) for number in range(corpus.sequences)])


def assert_same(batch, expected):
    assert all(torch.equal(batch[key], expected[key]) for key in expected), list(expected)


@pytest.mark.parametrize("family", if_installed(*FAMILIES))
def test_a_batch_is_the_processors_own(inputs, family):
    model, name = model_in(inputs, family), str(inputs / family)
    target = open_target(model, name, None, False, None, 400)
    batch = in_order(mix_of(inputs / "chats.jsonl", target))
    processor = open_processor(model.config, name, {"revision": None}, "")[0]._processor
    texts = [target.tokenizer.apply_chat_template(row["messages"], tokenize=False) for row in ROWS]
    images = [[Image.open(inputs / f"{name}.png") for name in names] for names in ("a", "", "bab")]
    images = images if family == "gemma4" else [each for row in images for each in row]
    expected = dict(processor(text=texts, images=images, padding=True, padding_side="right", return_tensors="pt"))
    expected["input_ids"] *= expected["attention_mask"]
    assert batch.keys() - expected.keys() == {"labels"}
    assert_same(batch, expected)
    assert learned(batch, target.tokenizer) == ["Red.<e>", "Hello<e>", "One.<e>Two.<e>"]


def test_every_form_of_an_image_gives_the_same_batch(inputs, target):
    contents = (inputs / "a.png").read_bytes()
    url = f"data:image/png;base64,{base64.b64encode(contents).decode()}"
    rows = [
        ROWS[0],
        {"messages": asking({"type": "image", "path": str(inputs / "a.png")}, "What?")},
        {"messages": asking({"type": "image_url", "image_url": {"url": url}}, "What?")},
        {"messages": asking({"type": "image", "text": None}, "What?"), "images": ["a.png"]},
        {"messages": chat("<image>What?", "Red."), "image": "a.png"},
        {"prompt": "What?", "completion": "Red.", "images": ["a.png"]},
    ]
    files = [write(inputs / f"form{number}.jsonl", [row]) for number, row in enumerate(rows)]
    messages = asking({"type": "image"}, "What?", answer=[{"type": "text", "text": "Red."}])
    table = pyarrow.Table.from_pylist([{"messages": messages, "images": [{"bytes": contents, "path": "gone.png"}]}])
    pyarrow.parquet.write_table(table, inputs / "form.parquet")
    first, *others = (mix_of(file, target) for file in [*files, inputs / "form.parquet"])
    for mix in others:
        assert mix.fingerprint == first.fingerprint
        assert_same(mix.batch(0, 1), first.batch(0, 1))


def test_no_row_is_cut_through_an_image(inputs, target):
    source = write(inputs / "long.jsonl", ROWS[2:])
    whole = mix_of(source, target).batch(0, 1)
    places = whole["mm_token_type_ids"][0].nonzero().flatten().tolist()
    batch = mix_of(source, type(target)(**vars(target) | {"seq_len": places[-1]})).batch(0, 1)
    assert learned(batch, target.tokenizer) == ["One.<e>"]
    assert batch["image_grid_thw"].tolist() == whole["image_grid_thw"][:1].tolist()
    assert batch["mm_token_type_ids"].sum() == len(batch["pixel_values"]) // 4 == 3


def test_the_fingerprint_follows_the_images_and_not_their_folder(inputs, target, tmp_path):
    for name in ("a.png", "b.png", "chats.jsonl"):
        shutil.copy(inputs / name, tmp_path)
    before = mix_of(tmp_path / "chats.jsonl", target)
    assert before.fingerprint == mix_of(inputs / "chats.jsonl", target).fingerprint
    Image.new("RGB", (12, 8)).save(tmp_path / "a.png")
    with pytest.raises(DataError, match=r"line \d: the image .* has changed"):
        before.batch(0, 3)
    assert mix_of(tmp_path / "chats.jsonl", target).fingerprint != before.fingerprint


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": asking(image("none.png"))}, "none.png.*no such file"),
        ({"messages": asking(image("chats.jsonl"))}, "no known format"),
        ({"messages": asking(image("data:image/png;base64,AAAA"))}, "cannot read its image"),
        ({"messages": asking(image("https://example.invalid/a.png"))}, "not fetched"),
        ({"messages": asking(image(7))}, "has the image 7"),
        ({"messages": asking({"type": "image"})}, "places for 1 images, and 0"),
        ({"messages": asking(image("a.png")), "images": ["b.png"]}, "places for 0 images, and 1"),
        ({"messages": asking({"type": "video", "video": "a.mp4"})}, "video and sound are not read"),
        ({"messages": chat("Draw", [image("a.png")])}, "an answer with an image"),
        ({"messages": chat("What is <i>?", "A token.")}, "has <i> in its text"),
    ],
)
def test_a_bad_image_stops_the_run_with_its_row(inputs, target, row, cause):
    with pytest.raises(DataError, match=f"bad.jsonl, line 2.*{cause}"):
        mix_of(write(inputs / "bad.jsonl", [ROWS[0], row]), target)


def test_only_images_need_a_processor_and_a_model_that_reads_them(inputs, target, tmp_path):
    target.tokenizer.save_pretrained(tmp_path)
    bare = open_target(model_in(inputs, "qwen3_vl_moe"), str(tmp_path), None, False, None, 64)
    assert "pixel_values" not in mix_of(write(inputs / "text.jsonl", ROWS[1:2]), bare).batch(0, 1)
    with pytest.raises(ModelError, match=r"line 1 has an image, but the processor .* cannot be opened"):
        mix_of(inputs / "chats.jsonl", bare)
    text_only = open_target(tiny_model("llama", vocab_size=272), str(tmp_path), None, False, None, 64)
    with pytest.raises(DataError, match=r"line 1 has an image, but .* reads only text"):
        mix_of(inputs / "chats.jsonl", text_only)


def test_the_data_command_shows_images(inputs, target, capsys):
    line = ["data", str(inputs / "qwen3_vl_moe"), str(inputs / "chats.jsonl"), "--seq-len", "400"]
    assert main([*line, "--cache-dir", str(inputs / ".cache")]) == 0
    out = capsys.readouterr().out
    assert "[user]<b><i>\u00d76</b>What?<e>\n[assistant]⟦Red.<e>⟧" in out and "Images: 4." in out


@pytest.mark.parametrize("family", if_installed(*FAMILIES))
@pytest.mark.sweep(2)
def test_train_gives_the_same_losses_on_two_ranks_and_after_a_resume(inputs, family, tmp_path, capsys):
    model_in(inputs, family)

    def train(out, steps, *flags):
        flags = ("--seq-len", "400", "--steps", str(steps), "--eval-data", os.fspath(inputs / "chats.jsonl"), *flags)
        assert main(command(inputs, tmp_path / out, *flags, "--save-every", "2", model=family, data="chats.jsonl")) == 0
        return column(tmp_path / out, "loss")

    alone = train("alone", 4)
    assert alone[-1] < alone[0]
    shutil.copytree(tmp_path / "alone", tmp_path / "resumed")
    shutil.rmtree(max((tmp_path / "resumed/checkpoints").glob("*4")))
    shutil.rmtree(tmp_path / "resumed/model")
    assert train("resumed", 4) == alone and "Resuming after step 2" in capsys.readouterr().out
    assert train("two", 4, "--nproc", "2", "--ep", "2") == pytest.approx(alone, rel=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("family", if_installed(*FAMILIES))
def test_adapters_train_on_images_in_a_pipeline_and_under_zero_3(inputs, family, tmp_path):
    model_in(inputs, family)
    losses = []
    for number, layout in enumerate([(), ("--nproc", "2", "--pp", "2"), ("--nproc", "2", "--zero", "3", "--ep", "2")]):
        flags, out = ("--seq-len", "400", "--steps", "3", "--lora-rank", "2", *layout), tmp_path / str(number)
        assert main(command(inputs, out, *flags, model=family, data="chats.jsonl")) == 0
        losses.append(column(out, "loss") + column(out, "grad_norm"))
    assert losses[1:] == [pytest.approx(losses[0], rel=2e-4)] * 2
