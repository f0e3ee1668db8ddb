"""`--config`, and the options that a run stores."""

from dataclasses import replace
from pathlib import Path

import pytest

from sennit.cli import main
from sennit.data.sources import find_files
from sennit.train.folder import RunFolder

BASE = 'model = "owner/model"\ndata = "owner/data"\nout = "/runs/a"\n'


@pytest.fixture
def parse(tmp_path, monkeypatch):
    """The job that a config file and flags give, or None if they are refused."""

    def parse(text, *flags):
        jobs = []
        monkeypatch.setitem(main.__globals__["train"].__globals__, "run_training", jobs.append)
        (tmp_path / "run.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        status = main(["train", *flags, "--config", str(tmp_path / "run.toml")])
        assert status == (0 if jobs else 2)
        return jobs[0] if jobs else None

    return parse


def test_keys_mean_what_flags_do(parse):
    text = 'seq-len = 32\nlr = 1e-4\nclip = "none"\ncut = [3, 1]\npp = 2\nrecompute = true\npacking = false\nzero = 3\n'
    flags = "owner/model owner/data --out /runs/a --seq-len 32 --lr 1e-4 --clip none --cut 3,1 --pp 2 --recompute"
    job = parse("\ufeff" + (BASE + text + 'override = ["a=1", "b=x y"]').replace("\n", "\r\n"))
    assert job == parse("", *flags.split(), "--no-packing", "--zero", "3", "--override", "a=1", "--override", "b=x y")
    assert (job.options.clip, job.options.cut, job.data.packing) == (None, (3, 1), False)


def test_flags_win(parse):
    job = parse(
        BASE + "epochs = 2\nbatch = 4\nseed = 5\nrecompute = true",
        "mine",
        "--steps",
        "3",
        "--batch",
        "8",
        "--recompute=false",
    )
    assert (job.settings.model, job.settings.data, job.options.recompute) == ("mine", "owner/data", False)
    assert (job.settings.steps, job.settings.epochs, job.settings.batch, job.settings.seed) == (3, None, 8, 5)


def test_the_stored_options_give_the_same_job(parse, tmp_path):
    flags = ["--trainable", 'layers\\.2"é😀\n', "--clip", "none", "--override", "a=[1, 2]", "--order", "dp,pp,tp"]
    job = parse(BASE, *flags, "--held-out", "0.1", "--no-packing", "--overwrite")
    RunFolder(tmp_path).store_options(job.values())
    stored = parse((tmp_path / "options.toml").read_text())
    assert stored == replace(job, settings=replace(job.settings, overwrite=False))
    assert stored.settings.out == Path("/runs/a")


@pytest.mark.parametrize("data", ["texts/*.txt", "**/a.txt", "../start*/texts/?.txt", "texts", "texts/a.txt"])
def test_stored_paths_mean_the_same_from_elsewhere(parse, tmp_path, monkeypatch, data):
    start = tmp_path / "start [1]"
    (start / "texts").mkdir(parents=True)
    (start / "texts/a.txt").write_text("text")
    monkeypatch.chdir(start)
    RunFolder(tmp_path).store_options(parse("", ".", data, "--out", "run", "--cache-dir", "cache").values())
    monkeypatch.chdir(tmp_path)
    job = parse((tmp_path / "options.toml").read_text())
    assert [file.resolve() for file in find_files(job.settings.data).chosen] == [start / "texts/a.txt"]
    assert (job.settings.model, job.settings.out, job.data.cache_dir) == (str(start), start / "run", start / "cache")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("micro_bach = 2", "The nearest is 'micro_batch'"),
        ("Steps = 2", "The nearest is 'steps'"),
        ("no_packing = true", "The nearest is 'packing'"),
        ("[train]\nsteps = 2", "[train] is a table"),
        ("steps = 2.5", "steps cannot be 2.5"),
        ("steps = [2]", "steps cannot be [2]"),
        ("revision = true", "revision cannot be True"),
        ("steps = 0", "steps=0"),
        ('steps = "many"', "many"),
        ("lr = 0,1", "line 4"),
        ("seq-len = 8\nseq_len = 9", "given twice"),
        ("cut = " + "[" * 5000, "not TOML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_named(parse, capsys, text, message):
    assert parse(BASE + text) is None
    assert message in capsys.readouterr().err


def test_a_file_that_cannot_be_read_is_named(parse, tmp_path, capsys):
    assert parse(BASE.encode("utf-16")) is None
    assert "run.toml: The file is not UTF-8" in capsys.readouterr().err
    assert main(["train", "--config", str(tmp_path / "missing.toml")]) == 2
    assert "missing.toml: Cannot read" in capsys.readouterr().err
