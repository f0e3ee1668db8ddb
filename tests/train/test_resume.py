"""The same `sennit train` command again goes on where the run was."""

import json
import math
import shutil
import signal

import pytest
from transformers import AutoTokenizer

from runs import DROPOUT, assert_same_run, column, command, contents, weights, write_inputs
from sennit.cli import main
from sennit.train.demo import reference_text, write_untrained_model
from sennit.train.metrics import Metrics

EVERY_STEP = ["--save-every", "1", "--keep", "9"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("inputs"))
    write_untrained_model(folder / "other-model", hidden_size=32, moe_intermediate_size=16, rms_norm_eps=1e-3)
    (folder / "other.txt").write_text(reference_text()[150:300])
    rows = [json.dumps({"text": f"Row {number} says hello."}) for number in range(20)]
    (folder / "rows.jsonl").write_text("\n".join(rows))
    return folder


@pytest.fixture(scope="module")
def unbroken(inputs, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    assert main(command(inputs, out, *EVERY_STEP, *DROPOUT)) == 0
    return out


def cut_back(run, out, step):
    """A copy of the run, as if all after this step's checkpoint had been lost but for the metrics."""
    shutil.copytree(run, out, dirs_exist_ok=True)
    shutil.rmtree(out / "model")
    for checkpoint in sorted((out / "checkpoints").iterdir())[step:]:
        shutil.rmtree(checkpoint)
    return out


@pytest.mark.parametrize("step", [0, 2, 6])
def test_a_resumed_run_equals_the_unbroken_one_bit_for_bit(inputs, unbroken, tmp_path, capsys, step):
    out = cut_back(unbroken, tmp_path, step)
    with (out / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo' * (step < 6))
    assert main(command(inputs, out, *DROPOUT, "--save-every", "2", "--save-in-background")) == 0
    assert (f"Resuming after step {step}." in capsys.readouterr().out) == (step > 0)
    assert_same_run(out, unbroken)
    assert step == 6 or [path.name[7:] for path in sorted(out.glob("checkpoints/*"))] == ["step-4", "step-6"]


def test_another_layout_goes_on_with_the_stored_schedule_and_micro_batch(inputs, tmp_path):
    whole = tmp_path / "whole"
    assert main(command(inputs, whole, *EVERY_STEP, "--micro-batch", "2")) == 0
    out = cut_back(whole, tmp_path / "resumed", 3)
    arguments = command(inputs, out, "--nproc", "2", "--pp", "2")
    del arguments[arguments.index("--steps") : arguments.index("--steps") + 2]
    assert main(arguments) == 0
    for name in ("step", "lr", "loss", "aux_loss", "grad_norm"):
        assert column(out, name) == pytest.approx(column(whole, name), rel=1e-4)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(inputs, unbroken, tmp_path, monkeypatch, capsys, number):
    before = signal.signal(number, signal.default_int_handler)
    with monkeypatch.context() as patch:
        patch.setattr(
            "sennit.train.loop.RunProgress.show", lambda _, step, *rest: step == 3 and signal.raise_signal(number)
        )
        assert main(command(inputs, tmp_path, *DROPOUT)) == 128 + number
    assert signal.signal(number, before) is signal.default_int_handler
    assert "Stopped and saved at step 3" in capsys.readouterr().out
    assert main(command(inputs, tmp_path, *DROPOUT)) == 0
    assert "Resuming after step 3" in capsys.readouterr().out
    assert_same_run(tmp_path, unbroken)


def test_a_finished_run_says_so_and_can_be_made_longer(inputs, unbroken, tmp_path, capsys):
    out = shutil.copytree(unbroken, tmp_path / "run")
    before = contents(out)
    shutil.copytree(inputs / "model", tmp_path / "moved")
    assert main(command(inputs, out, *DROPOUT, model=tmp_path / "moved")) == 0
    assert "already finished, at step 6" in capsys.readouterr().out
    assert contents(out) == before
    assert main(command(inputs, out, *DROPOUT, "--steps", "8")) == 0
    assert "had 6 steps, and now spans 8" in capsys.readouterr().out
    assert column(out, "step") == list(range(1, 9))
    assert not weights(out / "model")["lm_head.weight"].equal(weights(unbroken / "model")["lm_head.weight"])


@pytest.mark.parametrize(
    ("flags", "paths", "message"),
    [
        ([], {"data": "other.txt"}, "other data"),
        ([], {"model": "other-model"}, "another model"),
        (["--lr", "0.5"], {}, "lr=0.01, not 0.5"),
    ],
)
def test_a_change_is_refused_unless_it_is_asked_for(inputs, unbroken, tmp_path, capsys, flags, paths, message):
    out = cut_back(unbroken, tmp_path, 4)
    before = contents(out)
    assert main(command(inputs, out, *DROPOUT, *flags, **paths)) == 2
    assert message in capsys.readouterr().err
    assert contents(out) == before
    assert main(command(inputs, out, *DROPOUT, *flags, "--allow-changes", **paths)) == 0
    assert column(out, "loss")[:4] == column(unbroken, "loss")[:4]
    assert column(out, "loss")[5] != column(unbroken, "loss")[5]


def test_a_model_without_checkpoints_is_not_replaced(inputs, unbroken, tmp_path, capsys):
    out = shutil.copytree(unbroken, tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    assert main(command(inputs, out, *DROPOUT)) == 1
    assert "no checkpoint to resume from" in capsys.readouterr().err


def test_epochs_held_out_loss_and_tensorboard(inputs, tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    arguments = command(inputs, tmp_path, "--held-out", "4", "--eval-every", "3", "--tensorboard", data="rows.jsonl")
    arguments[arguments.index("--steps") : arguments.index("--steps") + 2] = ["--epochs", "1"]
    assert main(arguments) == 0
    steps = column(tmp_path, "step")[-1]
    assert 1 <= float(capsys.readouterr().out.partition("which is ")[2].split()[0]) < 1 + 1 / (steps - 1)
    losses = column(tmp_path, "held_out_loss")
    assert losses[0] == pytest.approx(math.log(256), rel=0.02)
    assert losses[-1] < 0.8 * losses[0]
    assert column(tmp_path, "held_out_perplexity") == pytest.approx([math.exp(loss) for loss in losses])
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("held_out_loss")
    assert [event.step for event in events] == [*range(0, steps, 3), steps]
    assert [event.value for event in events] == pytest.approx(losses)


@pytest.mark.parametrize("source", ["", "checkpoints", "checkpoints/000006-step-6"])
def test_export_gives_the_runs_model_and_tokenizer(unbroken, tmp_path, capsys, source):
    assert main(["export", str(unbroken / source), str(tmp_path)]) == 0
    found, expected = weights(tmp_path), weights(unbroken / "model")
    assert found.keys() == expected.keys()
    assert all(found[name].equal(weight) for name, weight in expected.items())
    assert len(AutoTokenizer.from_pretrained(tmp_path)("abc").input_ids) == 3
    assert main(["export", str(unbroken / source), str(tmp_path)]) == 1
    assert "already holds a model" in capsys.readouterr().err


def test_metrics_are_cut_back_to_whole_lines(tmp_path):
    file = tmp_path / "metrics.jsonl"
    file.write_text('{"step": 1}\n{"step": 2}')
    Metrics(file, done=2).record({"step": 3})
    assert column(tmp_path, "step") == [1, 3]
