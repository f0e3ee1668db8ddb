"""Each tracker, in its local or offline mode: a resumed run goes on in the same entry, and a failure stops nothing."""

import json
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest

from runs import column, command, write_inputs
from sennit.cli import main
from sennit.train import trackers

# The clients keep state for their whole process, so they get one of their own.
TWO_STARTS = """
import json, sys
from sennit.cli import main
line = json.loads(sys.argv[1])
sys.exit(main([*line, "--steps", "2"]) or main([*line, "--steps", "4"]))
"""


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("tracked"))
    local = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "TRACKIO_DIR": str(folder / "trackio")}
    local |= {f"WANDB_{kind}_DIR": str(folder / "wandb-home") for kind in ("CONFIG", "CACHE", "DATA")}
    local |= {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db", "DO_NOT_TRACK": "true", "HF_HUB_OFFLINE": "1"}
    line = command(
        folder, folder / "run", "--report-to", "WandB,mlflow,trackio,tensorboard", "--project", "knots", "--steps", "1"
    )
    at = line.index("--steps")
    script = [sys.executable, "-c", TWO_STARTS, json.dumps(line[:at] + line[at + 2 :])]
    ended = subprocess.run(script, env=os.environ | local, cwd=folder, capture_output=True, text=True, timeout=300)
    assert ended.returncode == 0 and "has failed" not in ended.stderr, ended.stderr
    return folder


def wandb_entries(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    for file in sorted(folder.glob("run/wandb/offline-run-*/*.wandb")):
        # LevelDB's log format, after a header of 7 bytes. These files are shorter than one block.
        rest, run_id = file.read_bytes()[7:], None
        while rest:
            end = 7 + int.from_bytes(rest[4:6], "little")
            record, rest = Record.FromString(rest[7:end]), rest[end:]
            run_id = f"{record.run.project}/{record.run.run_id}" if record.HasField("run") else run_id
            if items := {item.key or item.nested_key[0]: item.value_json for item in record.history.item}:
                yield run_id, int(items["step"]), float(items["loss"])


def mlflow_entries(folder):
    return sqlite3.connect(folder / "mlflow.db").execute("select run_uuid, step, value from metrics where key = 'loss'")


def trackio_entries(folder):
    rows = sqlite3.connect(folder / "trackio/knots.db").execute("select run_id, step, metrics from metrics")
    return [(run_id, step, json.loads(metrics)["loss"]) for run_id, step, metrics in rows]


def tensorboard_entries(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [
        ("", it.step, it.value) for it in EventAccumulator(str(folder / "run/tensorboard")).Reload().Scalars("loss")
    ]


def test_a_resumed_run_goes_on_in_the_same_entry_of_each_tracker(resumed):
    for read in (wandb_entries, mlflow_entries, trackio_entries, tensorboard_entries):
        entries, steps, losses = zip(*sorted(read(resumed)), strict=True)
        assert len(set(entries)) == 1 and steps == (1, 2, 3, 4), read.__name__
        assert list(losses) == pytest.approx(column(resumed / "run", "loss"))


@pytest.mark.parametrize("failure", ["to connect", "to send", "to answer"])
def test_a_tracker_that_fails_never_stops_training(failure, tmp_path, monkeypatch, caplog):
    release, sent = threading.Event(), []

    def send(step, _):
        if failure == "to answer":
            release.wait()
        sent.append(step)
        raise ConnectionError("unreachable")

    @contextmanager
    def connect(_):
        if failure == "to connect":
            raise PermissionError("no key")
        yield send

    monkeypatch.setitem(trackers.CONNECTIONS, "tensorboard", connect)
    monkeypatch.setattr(trackers, "CLOSING_SECONDS", 0.5)
    assert main(command(write_inputs(tmp_path), tmp_path / "run", "--tensorboard")) == 0
    assert len(column(tmp_path / "run", "loss")) == 6 and len(sent) == 6 * (failure == "to send")
    assert caplog.text.count("tensorboard has failed") == 1
    release.set()


def test_an_unknown_or_missing_tracker_is_refused_before_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    for name, advice in (("wanb", "'wandb', 'mlflow'"), ("wandb", "pip install wandb")):
        assert main(command(tmp_path, tmp_path / "run", "--report-to", name)) == 2
        assert advice in capsys.readouterr().err
