"""Runs whose model, data, tokens and run folder are all on a real S3 server."""

import errno
import io
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, redirect_stderr
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

from data_cases import write
from harness import on_ranks
from object_store import BUCKET, SECRET, copy, running_store
from runs import assert_same_run, column, weights, write_inputs
from sennit import Engine
from sennit.cli import main
from sennit.core import storage
from sennit.core.storage import locks, remote
from sennit.errors import RankError
from sennit.files.checkpoint import folder as checkpoints
from sennit.files.checkpoint import state as checkpoint_state
from sennit.train.demo import reference_text

RECIPE = ["--batch", "4", "--seq-len", "16", "--lr", "1e-2", "--lr-schedule", "constant", "--warmup-steps", "0"]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with running_store(tmp_path_factory.mktemp("store")) as store:
        yield store


@pytest.fixture(scope="module")
def inputs(store, tmp_path_factory):
    """On the disk, and under the same names in the bucket."""
    folder = write_inputs(tmp_path_factory.mktemp("inputs"))
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder / "model")
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    lines = [{"text": line} for line in reference_text()[:3000].splitlines() if line.strip()]
    write(folder / "data/a.jsonl", lines[:20])
    write(folder / "data/b.jsonl", lines[20:])
    copy(folder, BUCKET)
    return folder


def command(top, out, *flags):
    return ["train", f"{top}/model", f"{top}/data", "--out", str(out), *RECIPE, *map(str, flags)]


@pytest.fixture(autouse=True)
def own_caches(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def assert_close_run(out, expected):
    for name in ("loss", "grad_norm"):
        assert column(out, name) == pytest.approx(column(expected, name), rel=1e-4)
    torch.testing.assert_close(weights(out / "model"), weights(expected / "model"), atol=2e-4, rtol=0)


def test_a_run_in_the_store_resumes_in_another_layout_and_equals_a_local_one(inputs, tmp_path):
    usual = ["--held-out", 3, "--save-every", 1, "--cache-dir"]
    assert main(command(inputs, "local", "--steps", 4, *usual, "tokens")) == 0
    line = command(BUCKET, f"{BUCKET}/run", *usual, f"{BUCKET}/tokens", "--nproc", 2)
    assert main([*line, "--steps", "2", "--ep", "2"]) == 0
    # A run that started again would write these lines anew, with other timings.
    before = storage.place(f"{BUCKET}/run/metrics.jsonl").read_bytes()
    assert main([*line, "--steps", "4", "--pp", "2"]) == 0
    assert storage.place(f"{BUCKET}/run/metrics.jsonl").read_bytes().startswith(before)
    assert main(["export", f"{BUCKET}/run", f"{BUCKET}/exported"]) == 0
    assert main(["report", f"{BUCKET}/run"]) == 0
    out = copy(f"{BUCKET}/run", tmp_path / "fetched")
    assert_close_run(out, tmp_path / "local")
    assert column(out, "held_out_loss")[-1] == pytest.approx(column(tmp_path / "local", "held_out_loss")[-1], rel=1e-4)
    exported = copy(f"{BUCKET}/exported", tmp_path / "exported")
    torch.testing.assert_close(weights(exported), weights(out / "model"), atol=0, rtol=0)
    assert transformers.AutoModelForCausalLM.from_pretrained(exported) and transformers.AutoTokenizer.from_pretrained(
        exported
    )
    assert (out / "report.html").exists()
    assert not any(SECRET.encode() in file.read_bytes() for file in storage.files_under(out))
    assert f'out = "{BUCKET}/run"' in (out / "options.toml").read_text() and not list(tmp_path.glob("s3*"))


@pytest.mark.slow
def test_an_adapter_goes_to_the_store_and_is_trained_on_from_there(inputs, tmp_path):
    for top, out in ((inputs, tmp_path), (BUCKET, BUCKET)):
        flags = ["--steps", "2", "--cache-dir", "tokens"]
        assert main(command(top, f"{out}/lora", "--lora-rank", 2, *flags)) == 0
        assert main(["train", f"{out}/lora/model", f"{top}/data", "--out", f"{out}/again", *RECIPE, *flags]) == 0
    assert_same_run(copy(f"{BUCKET}/again", tmp_path / "fetched"), tmp_path / "again")


def test_training_goes_on_during_an_upload(inputs):
    has_stepped = threading.Event()
    step, commit = Engine.step, checkpoints.commit

    def stepping(engine, *args, **keywords):
        if engine.steps == 1:
            has_stepped.set()
        return step(engine, *args, **keywords)

    def committing(*args):
        assert has_stepped.wait(60)
        commit(*args)

    with mock.patch.object(Engine, "step", stepping), mock.patch.object(checkpoints, "commit", committing):
        assert main(command(inputs, f"{BUCKET}/behind", "--steps", 2, "--save-every", 1, "--cache-dir", "tokens")) == 0


def test_one_of_several_gets_the_lock_and_a_second_run_is_kept_out(inputs, monkeypatch, capsys):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3)
    with ExitStack() as held, ThreadPoolExecutor(6) as threads:
        lock = storage.place(f"{BUCKET}/taken/.lock")
        tries = [threads.submit(held.enter_context, locks.sole_writer(lock)) for _ in range(6)]
        assert Counter(type(each.exception()) for each in tries) == {type(None): 1, locks.Taken: 5}
        assert main(command(inputs, f"{BUCKET}/taken", "--steps", 1)) == 1
    assert "Another run is writing" in capsys.readouterr().err
    with locks.sole_writer(lock) as require:
        require()
        (lock / "000000009").write_bytes(b"A later run has taken over.")
        with pytest.raises(locks.Taken):
            require()


def test_a_run_that_loses_its_lease_during_an_upload_leaves_the_new_holders_checkpoints_alone(inputs, capsys):
    out = storage.place(f"{BUCKET}/lost")
    theirs = [out / f"checkpoints/{name}/manifest.json" for name in ("000001-step-1", "000002-step-2")]
    write_parts = checkpoint_state.write_parts

    def overtaken(*arguments):
        files = write_parts(*arguments)
        for file in (out / ".lock/000000009", *theirs):
            file.write_bytes(b"A later run has taken over.")
        return files

    with mock.patch.object(checkpoint_state, "write_parts", overtaken):
        assert main(command(inputs, out, "--steps", 1, "--keep", 1, "--cache-dir", "tokens")) == 1
    assert "Another run has taken over" in capsys.readouterr().err
    assert [file.read_bytes() for file in theirs] == [b"A later run has taken over."] * 2


@pytest.mark.parametrize(
    "url", ["s3://KEY:secret@bucket/run", "s3://KEY:a/secret/with+slashes@bucket/run", "https://secret@127.0.0.1:9/run"]
)
def test_a_url_with_a_password_is_refused_and_not_repeated(inputs, url, capsys):
    assert main(command(inputs, url)) == 2
    said = capsys.readouterr().err
    assert "has a password" in said and "secret" not in said


def test_a_folder_from_save_to_disk_is_refused_in_a_store(inputs, capsys):
    storage.place(f"{BUCKET}/saved/dataset_dict.json").write_text('{"splits": ["train"]}')
    assert main(["data", f"{inputs}/model", f"{BUCKET}/saved"]) == 1
    assert "Store it as Parquet" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "said"),
    [
        (f"train {BUCKET}/none {BUCKET}/data --out run", "Cannot find the model s3://bucket/none"),
        (f"train {BUCKET}/model {BUCKET}/none.jsonl --out run", "no data file s3://bucket/none.jsonl"),
        (f"export {BUCKET}/none out", "s3://bucket/none"),
    ],
)
def test_a_wrong_url_is_named(inputs, line, said, capsys):
    assert main(line.split()) in (1, 2) and said in capsys.readouterr().err


def _run_with_a_wrong_key(arguments):
    os.environ["AWS_SECRET_ACCESS_KEY"] = "another-secret"
    with redirect_stderr(io.StringIO()) as said:
        return main(arguments), said.getvalue()


def test_wrong_credentials_are_an_error_that_does_not_show_them(inputs):
    ((status, said),) = on_ranks(_run_with_a_wrong_key, 1, command(inputs, f"{BUCKET}/denied", "--steps", 1))
    assert status == 1 and "s3://bucket/denied" in said and "another-secret" not in said and "Traceback" not in said


def _run_with_a_failing_request(arguments, method, part):
    """On rank 0 alone, the store fails at that kind of request, if `part` is in its URL or among its callers."""
    request = getattr(remote.Remote, method)

    def failing(file, *args, **keywords):
        callers = [frame.name for frame in traceback.extract_stack()]
        if dist.get_rank() == 0 and (part in file.url or part in callers):
            raise OSError(errno.EIO, "The store is down", file.url)
        return request(file, *args, **keywords)

    setattr(remote.Remote, method, failing)
    with redirect_stderr(io.StringIO()) as said:
        return main(arguments), said.getvalue()


@pytest.mark.parametrize(("method", "part"), [("unlink", "/.scratch/"), ("read_range", "describe_run")])
def test_a_failure_of_the_store_that_one_rank_meets_at_the_start_is_named_on_all(inputs, method, part):
    arguments = command(inputs, f"{BUCKET}/failing-{method}", "--steps", 1, "--cache-dir", f"{BUCKET}/failing-tokens")
    for status, said in on_ranks(_run_with_a_failing_request, 2, arguments, method, part):
        assert status == 1 and "The store is down" in said


def _die_between_parts(url):
    import s3fs

    s3fs.S3FileSystem.default_block_size = 5 * 2**20
    with storage.place(url).open("wb") as file:
        file.write(bytes(12 * 2**20))
        assert file._stream.parts
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_file_that_is_cut_off_between_its_parts_does_not_appear(store):
    with pytest.raises(RankError, match="SIGKILL"):
        on_ranks(_die_between_parts, 1, f"{BUCKET}/large")
    assert not storage.place(f"{BUCKET}/large").exists()


def _run_until_a_kill(arguments, notes, killer, victim, changes, delay):
    """Rank `killer` kills the process `victim`, or itself, `delay` seconds after it has begun its nth change."""
    locks.LEASE_SECONDS = 1
    commit = checkpoints.commit

    def kill(url):
        with (notes / "kills").open("a") as file:
            print(url, file=file)
        os.kill(victim or os.getpid(), signal.SIGKILL)

    def counted(method):
        def change(file, *args, **keywords):
            nonlocal changes
            url = str(getattr(file, "_file", file))
            if "/.lock/" not in url and (changes := changes - 1) == 0:
                threading.Timer(delay, kill, [url]).start()
            return method(file, *args, **keywords)

        return change

    def committing(path, *args):
        commit(path, *args)
        (notes / f"finished-{path.name}").touch()

    checkpoints.commit = committing
    if dist.get_rank() == killer:
        for name in ("write_bytes", "copy_to", "unlink"):
            setattr(remote.Remote, name, counted(getattr(remote.Remote, name)))
        remote._Upload.close = counted(remote._Upload.close)
    status = main(arguments)
    # A kill that is on its way still counts for this run.
    for timer in (each for each in threading.enumerate() if isinstance(each, threading.Timer)):
        timer.join()
    return status


@pytest.mark.slow
@pytest.mark.parametrize("kills", [4, 50])
def test_kills_of_a_rank_or_the_server_lose_no_finished_checkpoint(store, inputs, tmp_path, kills, capsys):
    flags = ["--steps", 6, "--save-every", 1, "--ep", 2, "--cache-dir", tmp_path / "tokens"]
    assert on_ranks(main, 2, command(inputs, tmp_path / "unbroken", *flags)) == [0, 0]
    chance, moments, runs = random.Random(kills), Counter(), 0
    while moments.total() < kills:
        runs += 1
        out = storage.place(f"{BUCKET}/killed-{kills}-{runs}")
        (notes := tmp_path / str(runs)).mkdir()
        statuses = None
        # A run is then left to finish. Otherwise most kills would fall on its export, which starts over each time.
        limit = min(kills, moments.total() + 7)
        while statuses != [0, 0]:
            killer = chance.choice([0, 0, 1]) if moments.total() < limit else None
            victim = store.server.pid if moments.total() % 4 == 1 else None
            plan = killer, victim, chance.randint(1, 3 if killer else 45), chance.uniform(0, 0.01)
            (notes / "kills").write_text("")
            try:
                statuses = on_ranks(_run_until_a_kill, 2, command(BUCKET, out, *flags), notes, *plan, timeout=600)
            except RankError as error:
                assert not victim and f"Rank {killer}" in str(error), error
            if url := (notes / "kills").read_text():
                part = "a checkpoint" if "/checkpoints/" in url else "another file"
                moments["the server" if victim else "a rank", part] += 1
                if victim:
                    store.kill()
                    store.start()
            else:
                assert statuses == [0, 0]
            if finished := sorted(file.name.removeprefix("finished-") for file in notes.glob("finished-*")):
                stored = checkpoints.list_checkpoints(out / "checkpoints")
                assert stored[0].name >= finished[-1]
                assert not any(checkpoints.find_damage(each, 0, 1) for each in stored)
        assert_same_run(copy(out, notes / "fetched"), tmp_path / "unbroken")
    with capsys.disabled():
        print(dict(moments))


def on_two_hosts(folder, arguments):
    """Each has a home, a working folder and a temporary one of its own. Gives their statuses, and what they said."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = ["--master-addr=127.0.0.1", f"--master-port={free.getsockname()[1]}", "--nnodes=2"]
    with ExitStack() as cleanup:
        hosts = []
        for number in range(2):
            home = folder / f"host-{number}"
            shutil.rmtree(home, ignore_errors=True)
            home.mkdir()
            own = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME", "HF_HOME"), str(home))
            line = [sys.executable, "-m", "torch.distributed.run", *meeting, f"--node-rank={number}", "-m", "sennit"]
            streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            hosts.append(subprocess.Popen([*line, *arguments], cwd=home, env=os.environ | own, **streams))
            cleanup.callback(hosts[-1].terminate)
        said = [host.communicate(timeout=600)[0] for host in hosts]
    return [host.returncode for host in hosts], said


@pytest.mark.slow
def test_two_hosts_need_no_shared_disk(inputs, tmp_path):
    assert main(command(inputs, "local", "--steps", 4, "--cache-dir", "tokens")) == 0
    for flags in (["--steps", 2, "--ep", 2, "--cache-dir", f"{BUCKET}/their-tokens"], ["--steps", 4, "--pp", 2]):
        statuses, said = on_two_hosts(tmp_path, command(BUCKET, f"{BUCKET}/hosts", *flags))
        assert statuses == [0, 0], said
    assert "Resuming after step 2" in said[0] and SECRET not in "".join(said)
    assert_close_run(copy(f"{BUCKET}/hosts", tmp_path / "fetched"), tmp_path / "local")

    statuses, said = on_two_hosts(tmp_path, command(BUCKET, "on-own-disk", "--steps", 4))
    assert all(statuses) and all("does not see what rank 0 writes" in each and "step 1" not in each for each in said)
