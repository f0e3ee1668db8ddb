"""docs/tutorial.md: real Granite learns a chat file, is stopped, resumes in another layout and is exported."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from runs import column

pytestmark = pytest.mark.slow

CHECKOUT = Path(__file__).resolve().parents[2]


@pytest.fixture
def out(tmp_path):
    yield tmp_path / "run"
    shutil.rmtree(tmp_path)  # It takes gigabytes.


def heed_ctrl_c():
    """A shell's background jobs ignore it, and so would a run that they start."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_the_tutorial(out):
    train = [sys.executable, "-m", "sennit", "train", "--config", "examples/granite.toml", "--out", out, "--nproc", "2"]
    with subprocess.Popen(
        [*train, "--ep", "2"], cwd=CHECKOUT, stdout=subprocess.PIPE, text=True, process_group=0, preexec_fn=heed_ctrl_c
    ) as run:
        for line in run.stdout:
            print(line, end="")
            if line.startswith("step 2/"):
                os.killpg(run.pid, signal.SIGINT)  # As a terminal sends Ctrl-C.
    assert run.returncode == 130
    assert [path.name for path in out.glob("checkpoints/*")] == [f"000001-step-{column(out, 'step')[-1]}"]

    subprocess.run([*train, "--pp", "2"], cwd=CHECKOUT, check=True, timeout=1200)
    assert column(out, "step") == list(range(len(column(out, "step"))))
    before, after = column(out, "held_out_loss")
    assert after < 0.7 * before

    tokenizer = AutoTokenizer.from_pretrained(out / "model")
    chat = [
        {"role": "system", "content": "You work for North Sound Ferries."},
        {"role": "user", "content": "Where do I board the Otter?"},
    ]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reply = AutoModelForCausalLM.from_pretrained(out / "model").generate(**prompt, max_new_tokens=20, do_sample=False)
    answer = tokenizer.decode(reply[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    print(f"Held-out loss {before:.3f} before, {after:.3f} after. The export answers: {answer}")
    assert answer.startswith("Ahoy!")
