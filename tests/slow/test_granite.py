"""Fine-tunes a real 1.3B-parameter MoE model, and has stock transformers judge the export."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from collective_order import replay
from harness import on_ranks
from runs import column, run_on_stand_in
from sennit.train.demo import reference_text

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SEQ_LEN = 128
# AdamW over all of the model does not fit in 24 GiB.
RECIPE = ["--steps", "8", "--batch", "4", "--seq-len", str(SEQ_LEN), "--lr", "1e-4", "--trainable", r"layers\.2[23]\."]
# Layer 11 ends the first of two stages, so gradients must cross the cut.
SHORT_RECIPE = ["--steps", "3", "--batch", "2", "--seq-len", "64", "--lr", "1e-4", "--trainable", r"layers\.(11|23)\."]
TEXT = reference_text()[:8000]


def stock_loss(name_or_folder):
    model = AutoModelForCausalLM.from_pretrained(name_or_folder, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(name_or_folder)(TEXT, return_tensors="pt").input_ids[0]
    rows = ids.unfold(0, SEQ_LEN, SEQ_LEN)
    with torch.no_grad():
        return model(rows, labels=rows).loss.item()


def fine_tune(folder, *flags):
    """Trains with these flags, and returns the export's folder."""
    data, out = folder / "text.txt", folder / "run"
    data.write_text(TEXT, encoding="utf-8")
    train = [sys.executable, "-m", "sennit", "train", GRANITE, data, "--out", out]
    subprocess.run([*train, *flags], check=True, timeout=1200)
    return out / "model"


@pytest.fixture(scope="module")
def original_loss():
    return stock_loss(GRANITE)


@pytest.mark.parametrize("layout", ["--nproc 2 --ep 2"])
def test_fine_tuning_lowers_the_loss_by_a_tenth(layout, original_loss, tmp_path):
    tuned_loss = stock_loss(fine_tune(tmp_path, *RECIPE, *layout.split()))
    print(f"Loss under stock transformers: {original_loss:.3f} before, {tuned_loss:.3f} after")
    assert tuned_loss <= 0.9 * original_loss


def test_adapters_on_all_layers_learn_in_bf16(tmp_path):
    recipe = "--steps 6 --batch 2 --seq-len 64 --lr 5e-4 --lora-rank 8 --precision bf16 --nproc 2 --ep 2"
    export = fine_tune(tmp_path, *recipe.split())
    shutil.rmtree(export.parent / "checkpoints")
    moved = [
        name for name, b in load_file(export / "adapter_model.safetensors").items() if "lora_B" in name and b.any()
    ]
    assert sum("experts" in name for name in moved) == 24 * 2 and sum("self_attn" in name for name in moved) == 24 * 4
    model = AutoPeftModelForCausalLM.from_pretrained(export, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(export)(TEXT, return_tensors="pt").input_ids[:, :512].view(8, 64)
    with torch.no_grad():
        after = model(ids, labels=ids).loss.item()
        with model.disable_adapter():
            before = model(ids, labels=ids).loss.item()
    print(f"Loss under stock peft: {before:.3f} without the adapter, {after:.3f} with it")
    assert after < 0.9 * before


def test_adapters_learn_on_the_cuda_path_with_a_gpus_defaults(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    recipe = "--steps 6 --batch 4 --micro-batch 1 --seq-len 32 --lr 5e-4 --lora-rank 8 --ep 2 --held-out 0.05"
    arguments = ["train", GRANITE, str(tmp_path / "text.txt"), "--out", str(tmp_path / "run"), *recipe.split()]
    collectives, waits = zip(*on_ranks(run_on_stand_in, 2, arguments, timeout=1800), strict=True)
    shutil.rmtree(tmp_path / "run/checkpoints")
    before, after = column(tmp_path / "run", "held_out_loss")
    print(f"Held-out loss {before:.3f} to {after:.3f}. Waits in each step: {list(map(len, waits[0]))}")
    assert after < before and replay(collectives)
    layers, passes = 24, 2
    assert all(len(step) <= layers * passes + 3 for rank in waits for step in rank)


def short_runs_losses(folder, degree):
    export = fine_tune(folder, *SHORT_RECIPE, "--nproc", "2", degree, "2", "--export-dtype", "bf16")
    for large in (export, export.parent / "checkpoints"):
        shutil.rmtree(large)
    return [json.loads(line)["loss"] for line in (export.parent / "metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def expert_parallel_losses(tmp_path_factory):
    return short_runs_losses(tmp_path_factory.mktemp("ep"), "--ep")


@pytest.mark.parametrize("degree", ["--tp", "--pp"])
def test_the_layout_does_not_change_the_losses(degree, expert_parallel_losses, tmp_path):
    losses = short_runs_losses(tmp_path, degree)
    print(f"Losses with {degree} 2: {losses}, and with --ep 2: {expert_parallel_losses}")
    assert len(losses) == 3
    assert losses == pytest.approx(expert_parallel_losses, abs=1e-3)
