"""An export of a real MoE model can stand in for the original: file for file, and in another inference engine."""

import filecmp
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, GenerationConfig

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CHATS = Path(__file__).resolve().parents[2] / "examples/handbook_chats.jsonl"
LLAMA_CPP = os.environ.get("SENNIT_LLAMA_CPP")
"""A folder with llama.cpp's `llama-completion` and `convert_hf_to_gguf.py`."""
QUESTIONS = ("Where do I board the Otter?", "What is the capital of France?", "Why is the sea salty?")
NEW_TOKENS = 24


@pytest.fixture
def folder(tmp_path):
    yield tmp_path
    shutil.rmtree(tmp_path)  # It takes gigabytes.


def run(*command):
    command = [str(word) for word in command]
    return subprocess.run(command, check=True, timeout=1200, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE).stdout


def train(out, recipe):
    print(run(sys.executable, "-m", "sennit", "train", GRANITE, CHATS, "--out", out, *recipe.split()).decode())
    return out / "model"


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_stands_in_for(source, export):
    shipped, exported = tensors_in(source), tensors_in(export)
    assert shipped and exported.keys() == shipped.keys()
    for name, tensor in shipped.items():
        assert (exported[name].dtype, exported[name].shape) == (tensor.dtype, tensor.shape), name
        # As bytes, because 0.0 equals -0.0.
        assert torch.equal(exported[name].view(torch.uint8), tensor.view(torch.uint8)), name

    rewritten = {"config.json": AutoConfig, "generation_config.json": GenerationConfig}
    side_files = {file.name for file in source.iterdir() if ".safetensors" not in file.name} - rewritten.keys()
    assert side_files >= {"README.md", "tokenizer.json", "merges.txt"}
    assert filecmp.cmpfiles(source, export, side_files, shallow=False)[1:] == ([], [])
    for reader in rewritten.values():
        before, after = (json.loads(reader.from_pretrained(each).to_json_string()) for each in (source, export))
        assert after | {"transformers_version": None} == before | {"transformers_version": None}
    print(f"{export} has the source's {len(shipped)} tensors and {len(side_files)} side files.")


def test_a_run_that_changes_no_weight_gives_back_the_source(folder):
    # A rate of 0 is refused. This one's updates are rounded away, since no weight of a norm is near 0.
    recipe = r"--steps 1 --batch 2 --lr 1e-30 --trainable layers\.23\..*norm --nproc 2 --ep 2 --export-dtype source"
    source = Path(snapshot_download(GRANITE))
    assert_stands_in_for(source, train(folder / "run", recipe))
    run(sys.executable, "-m", "sennit", "export", folder / "run", folder / "again", "--dtype", "source")
    assert_stands_in_for(source, folder / "again")


def answers_of_transformers(name_or_folder, prompts):
    tokenizer = AutoTokenizer.from_pretrained(name_or_folder)
    model = AutoModelForCausalLM.from_pretrained(name_or_folder, dtype=torch.float32)
    for prompt in prompts:
        inputs = tokenizer(prompt, return_tensors="pt")
        reply = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False)
        yield tokenizer.decode(reply[0, inputs.input_ids.shape[1] :], skip_special_tokens=True).strip()


def answer_of_llama_cpp(gguf, prompt):
    flags = f"--temp 0 -n {NEW_TOKENS} -c 512 -t 1 -no-cnv --no-display-prompt --no-warmup --offline"
    answer = run(Path(LLAMA_CPP, "llama-completion"), "-m", gguf, "-p", prompt, *flags.split())
    return answer.decode().strip().removesuffix("[end of text]").strip()


@pytest.mark.skipif(not LLAMA_CPP, reason="SENNIT_LLAMA_CPP does not name llama.cpp's folder")
def test_llama_cpp_answers_as_transformers_does(folder):
    recipe = "--steps 8 --batch 2 --lr 1e-3 --lora-rank 8 --precision bf16 --merge --export-dtype source"
    export, gguf = train(folder / "run", recipe), folder / "model.gguf"
    # In fp32 on both sides, so that rounding does not decide between two likely tokens.
    run(sys.executable, Path(LLAMA_CPP, "convert_hf_to_gguf.py"), export, "--outfile", gguf, "--outtype", "f32")

    system = {"role": "system", "content": "You work for North Sound Ferries."}
    chats = [[system, {"role": "user", "content": question}] for question in QUESTIONS]
    tokenizer = AutoTokenizer.from_pretrained(export)
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
    served, expected = (
        [answer_of_llama_cpp(gguf, each) for each in prompts],
        [*answers_of_transformers(export, prompts)],
    )
    print(f"llama.cpp: {served}\ntransformers: {expected}")
    assert served == expected
    # The chats' greeting shows that the tuned weights were served.
    (untuned,) = answers_of_transformers(GRANITE, prompts[:1])
    assert served[0].startswith("Ahoy!") and not untuned.startswith("Ahoy!")
