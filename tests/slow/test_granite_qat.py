"""A real 1.3B-parameter MoE model in FP8: rounded after training, and trained through the rounding."""

import pytest
import torch
from transformers import AutoTokenizer

import sennit
from harness import on_ranks
from quantized_models import load
from sennit.model.lora import add_lora
from sennit.train.demo import reference_text

pytestmark = pytest.mark.slow

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
STEPS = 6


def batches():
    """Of two rows of 128 tokens to train on, and then one of eight rows that is held out."""
    ids = AutoTokenizer.from_pretrained(GRANITE)(reference_text()[:20000], return_tensors="pt").input_ids[0]
    rows = ids.unfold(0, 128, 128)
    return [{"input_ids": each, "labels": each} for each in (*rows[: 2 * STEPS].split(2), rows[2 * STEPS :][:8])]


def train(folder, qat):
    *training, held_out = batches()
    torch.manual_seed(0)
    model = add_lora(sennit.open_model(GRANITE), 8)
    engine = sennit.parallelize(model, torch.optim.AdamW(model.parameters(), lr=5e-4), precision="bf16", qat=qat)
    before = engine.evaluate(held_out).loss
    for batch in training:
        engine.step(batch)
    survival = engine.export(folder, "fp8")
    return before, engine.evaluate(held_out).loss, survival


def reopened_loss(folder):
    """A new adapter adds only zeros. It gives the linear layers the matmul that they had in training.

    On a processor without bf16 instructions, a plain layer's matmul adds its terms in another order.
    """
    model = add_lora(sennit.open_model(folder), 8)
    return sennit.parallelize(model, None, precision="bf16").evaluate(batches()[-1]).loss


@pytest.mark.parametrize("qat", [None, "fp8"])
def test_the_export_keeps_what_was_learned(qat, tmp_path):
    ((before, last, survival),) = on_ranks(train, 1, tmp_path, qat, timeout=3000)
    (reopened,) = on_ranks(reopened_loss, 1, tmp_path, timeout=600)
    with torch.no_grad():
        stock = load(tmp_path)(**batches()[-1]).loss.item()
    size = sum(file.stat().st_size for file in tmp_path.glob("*.safetensors"))
    print(f"qat={qat}: {before:.4f} to {last:.4f}. The export of {size:,} bytes: {reopened:.4f}, {stock:.4f} in stock.")
    print(survival)
    assert max(reopened, stock) < before - 0.8 * (before - last) < before
    assert qat is None or reopened == pytest.approx(last, rel=1e-6)
