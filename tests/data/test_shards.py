"""A corpus of several shards has the same rows as a whole one, and is prepared only once."""

import gzip
import io
import json
import os
import re
import time
from collections import Counter
from contextlib import ExitStack, nullcontext, redirect_stderr
from datetime import timedelta
from unittest import mock

import datasets
import pyarrow
import pyarrow.parquet
import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from collective_order import replay
from data_cases import BYTES, chat, corpus_of, epoch, texts, write
from harness import on_ranks
from runs import column, command, run_on_stand_in, write_inputs
from sennit.cli import main
from sennit.core import storage
from sennit.data import cache, preparing, shards, workers
from sennit.data.mix import prepare
from sennit.data.options import DataOptions
from sennit.data.shards import Piece, bytes_of
from sennit.data.target import Target
from sennit.errors import DataError

ROWS = [{"text": f"rów {number}" + " and on" * (number % 5)} for number in range(60)]
EXPECTED = sorted(row["text"] + "<e>" for row in ROWS)


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 400)
    monkeypatch.setattr(workers, "cores_for_rank", lambda: 1)


def saved(folder, form):
    if form == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS), folder / "a.parquet", row_group_size=7)
        return folder / "a.parquet"
    if form == "saved":
        datasets.Dataset.from_list(ROWS).save_to_disk(folder / "saved")
        return folder / "saved"
    if form == "files":
        for start in range(0, len(ROWS), 2):
            write(folder / f"many/{start}.jsonl.gz", gzip.compress(json.dumps(ROWS[start : start + 2]).encode()))
        return folder / "many"
    lines = [json.dumps(row, ensure_ascii=False, indent=1 if form == "indented" else None) for row in ROWS]
    forms = {"windows": "\ufeff" + "\r\n".join(lines), "list": "[" + ",\n".join(lines) + "]"}
    return write(folder / "a.jsonl", forms.get(form, "\n".join(lines)))


@pytest.mark.parametrize("form", ["lines", "windows", "indented", "list", "parquet", "saved", "files"])
def test_each_row_is_in_one_shard_and_the_same_rows_are_held_out(tmp_path, form, monkeypatch):
    source = saved(tmp_path, form)
    mix = corpus_of(source, tmp_path, packing=False, held_out=9)
    held = [text for batch in mix.held_out_batches(4) for text in texts(batch)]
    assert mix.parts[0].corpus.facts["shards"] > 2 and sorted(held + texts(epoch(mix))) == EXPECTED
    monkeypatch.setattr(shards, "SHARD_BYTES", 2**20)
    whole = corpus_of(source, tmp_path, packing=False, held_out=9)
    assert held == texts(next(whole.held_out_batches(9))) and texts(epoch(whole)) == texts(epoch(mix))


@given(st.text("ab é\n}{", max_size=60), st.integers(2, 9), st.sampled_from(["txt", "jsonl"]), st.integers(1, 9))
def test_the_pieces_of_a_file_meet_exactly(tmp_path_factory, text, parts, suffix, searched):
    file = write(tmp_path_factory.getbasetemp() / f"pieces.{suffix}", content := (text + "}\n{a b" * 2).encode())
    with mock.patch.object(shards, "SEARCHED_BYTES", searched):
        spans = [bytes_of(Piece(file, part, parts)) for part in range(parts)]
    assert "".join(content[span.start : span.stop].decode() for span in spans) == content.decode()


def test_a_long_text_is_cut_between_words_and_ends_once(tmp_path):
    text = " ".join(row["text"] for row in ROWS)
    corpus = corpus_of(write(tmp_path / "a.txt", text), tmp_path, seq_len=32).parts[0].corpus
    ids = [token % 2**30 for number in range(corpus.sequences) for token in corpus.sequence(number).tolist()]
    assert BYTES.decode(ids) == text + "<e>" and corpus.facts["shards"] > 2 and corpus.facts["rows"] == 1


def test_a_new_length_tokenizes_nothing_and_a_start_reads_only_the_manifest(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"messages": chat(row["text"], "Yes.")} for row in ROWS])
    first = corpus_of(path, tmp_path, seq_len=None)
    with mock.patch.object(preparing, "tokenize", side_effect=AssertionError):
        assert corpus_of(path, tmp_path, seq_len=200, held_out=3).sequences < first.sequences
        with mock.patch("pathlib.Path.open", autospec=True, side_effect=type(path).open) as opened:
            assert corpus_of(path, tmp_path, seq_len=None).fingerprint == first.fingerprint
    assert [call.args[0].name for call in opened.call_args_list if ".cache" in call.args[0].parts] == ["record.json"]


def test_a_restart_keeps_the_finished_shards(tmp_path):
    path, tokenize, done = write(tmp_path / "a.jsonl", ROWS), preparing.tokenize, []

    def interrupted(folder, shard, **more):
        if len(done) == 3:
            done.append("stop")
            raise KeyboardInterrupt
        done.append(shard.name)
        return tokenize(folder, shard, **more)

    with mock.patch.object(preparing, "tokenize", interrupted):
        with pytest.raises(KeyboardInterrupt):
            corpus_of(path, tmp_path)
        mix = corpus_of(path, tmp_path, packing=False)
    assert len(done) - 1 == len(set(done)) - 1 == mix.parts[0].corpus.facts["shards"]
    assert sorted(texts(epoch(mix))) == EXPECTED


@pytest.mark.parametrize("name", ["tokens.bin", "index.bin"])
def test_a_damaged_shard_is_named_when_it_is_used_and_is_then_made_again(tmp_path, name):
    path = write(tmp_path / "a.jsonl", ROWS)
    expected = texts(epoch(corpus_of(path, tmp_path, seq_len=32)))
    file = min(tmp_path.glob(f".cache/*/{name}"))
    write(file, bytes([file.read_bytes()[0] ^ 4]) + file.read_bytes()[1:])
    damaged = corpus_of(path, tmp_path, seq_len=32)
    with pytest.raises(DataError, match=r"a.jsonl, part \d of \d in .* are damaged"):
        epoch(damaged)
    assert texts(epoch(corpus_of(path, tmp_path, seq_len=32))) == expected


def test_a_purged_cache_stops_a_run_only_once(tmp_path):
    path = write(tmp_path / "a.jsonl", ROWS)
    expected = texts(epoch(corpus_of(path, tmp_path, seq_len=32)))
    for file in tmp_path.glob(".cache/*/tokens.bin"):
        file.unlink()
    with pytest.raises(DataError, match="damaged or gone"):
        epoch(corpus_of(path, tmp_path, seq_len=32))
    assert texts(epoch(corpus_of(path, tmp_path, seq_len=32))) == expected


def test_two_machines_whose_locks_do_not_meet_may_write_one_entry(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "one_at_a_time", lambda *_: nullcontext())

    def quick(folder):
        write(folder / "tokens.bin", "whole")
        return {"by": "the quick one"}

    def slow(folder):
        write(folder / "tokens.bin", "half")
        with mock.patch("socket.gethostname", return_value="another"):
            cache.Cache(tmp_path).get("key", quick)
        return {"by": "the slow one"}

    assert cache.Cache(tmp_path).get("key", slow) == {"by": "the quick one"}
    assert (tmp_path / "key/tokens.bin").read_text() == "whole" and not list(tmp_path.glob("*.partial"))


def test_a_stored_run_from_before_there_were_shards_keeps_its_order(tmp_path):
    """The fingerprint is the one that release 87f6b22 gives."""
    target = Target(BYTES, 32, len(BYTES), True, is_sharded=False)
    options = DataOptions(cache_dir=tmp_path / ".cache", held_out=5)
    rows = [{"prompt": row["text"][:9], "completion": "Yes"} for row in ROWS]
    found = [
        prepare(str(write(tmp_path / f"{name}.jsonl", content)), target, options, 0).fingerprint[:16]
        for name, content in (("text", ROWS), ("chats", rows))
    ]
    assert found == ["8e662dea0049ede5", "2b7e9e2b7b427fa1"]


def _prepare_in_a_team(path, cores):
    shards.SHARD_BYTES = 400
    workers.cores_for_rank = lambda: cores
    team = workers.Team(dist.get_rank(), dist.get_world_size(), dist.group.WORLD.get_group_store())
    tokenize = preparing.tokenize

    def noted(folder, shard, **more):
        with (path.parent / "done").open("a") as file:
            print(shard.name, file=file)
        return tokenize(folder, shard, **more)

    preparing.tokenize = noted
    target = Target(BYTES, 256, len(BYTES), True, (BYTES.eos_token_id,))
    try:
        return prepare(str(path), target, DataOptions(cache_dir=path.parent / "theirs"), 0, team).fingerprint
    except DataError as error:
        return str(error)


@pytest.mark.parametrize(("ranks", "cores"), [(1, 2), (3, 2)])
def test_ranks_and_cores_share_the_work_and_a_bad_row_stops_them_all(tmp_path, ranks, cores):
    alone = corpus_of(path := write(tmp_path / "a.jsonl", ROWS), tmp_path)
    assert on_ranks(_prepare_in_a_team, ranks, path, cores) == [alone.fingerprint] * ranks
    assert (
        list(Counter((tmp_path / "done").read_text().splitlines()).values())
        == [1] * alone.parts[0].corpus.facts["shards"]
    )
    write(path, [*ROWS[:40], {"text": []}, {"text": {"a": 1}}, *ROWS[40:]])
    assert all("a.jsonl from byte" in said for said in on_ranks(_prepare_in_a_team, ranks, path, cores))


def _meet_late(seconds):
    team = workers.Team(dist.get_rank(), dist.get_world_size(), dist.group.WORLD.get_group_store())
    impatient = dist.new_group(backend="gloo", timeout=timedelta(seconds=seconds))
    for late in range(team.size):
        with team.waiting_for_all():
            time.sleep(1.5 * seconds * (team.rank == late))
        dist.barrier(impatient)
    return True


def test_ranks_wait_for_a_slow_tokenizer_longer_than_a_collective_would():
    assert on_ranks(_meet_late, 2, 2) == [True, True]


def test_a_full_disk_on_one_rank_stops_the_others():
    store = dist.HashStore()
    with pytest.raises(OSError, match="No space"):
        workers.Team(0, 2, store).each_shard(mock.Mock(side_effect=OSError(28, "No space left")), 4, "Tokenized")
    with pytest.raises(DataError, match=r"Rank 0 cannot keep its tokens.*No space left"):
        workers.Team(1, 2, store).each_shard(lambda number, wait: {}, 4, "Tokenized")


def _train_on_a_copy_of_its_own(inputs, top):
    with redirect_stderr(io.StringIO()) as said:
        os.chdir(top / str(dist.get_rank()))
        return main(
            ["train", str(inputs / "model"), "data", "--from-scratch", "--out", str(top / "run")]
        ), said.getvalue()


def test_machines_with_different_validation_data_are_refused(tmp_path):
    for name in ("0/data/train.jsonl", "1/data/train.jsonl", "0/data/val.jsonl"):
        write(tmp_path / name, ROWS)
    (first, said), (second, _) = on_ranks(_train_on_a_copy_of_its_own, 2, write_inputs(tmp_path), tmp_path)
    assert first == second == 1 and "different data to measure" in said


def _train_on_shards(arguments, whole_batches=False):
    """Gives the bytes of tokens that this rank has read."""
    shards.SHARD_BYTES = 400
    with ExitStack() as patches:
        read = patches.enter_context(mock.patch.object(storage, "read_range", side_effect=storage.read_range))
        if whole_batches:
            patches.enter_context(mock.patch("sennit.data.mix.Mix.is_large", False))
        assert main(arguments) == 0
    return sum(
        stop - start for file, start, stop in (call.args for call in read.call_args_list) if file.name == "tokens.bin"
    )


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (4, "--batch 8 --ep 2"),
        (2, "--batch 5 --micro-batch 2 --balance layer --balance-weight 0.1 --held-out 3"),
        (4, "--batch 3 --pp 2 --held-out 1"),
        (4, "--batch 3 --micro-batch 2 --cp 2"),
    ],
)
def test_each_rank_reads_only_its_rows_and_the_run_is_that_of_whole_batches(tmp_path, ranks, flags):
    inputs = write_inputs(tmp_path)
    write(inputs / "a.jsonl", ROWS)
    line = [command(inputs, tmp_path / out, *flags.split(), data="a.jsonl") for out in ("whole", "own")]
    whole = re.sub(" --(ep|pp|cp) 2", "", " ".join(line[0])).split()
    (everything,) = on_ranks(_train_on_shards, 1, whole, True)
    read = on_ranks(_train_on_shards, ranks, line[1])
    for name in ("loss", "aux_loss", "grad_norm", "tokens", "held_out_loss"):
        assert column(tmp_path / "own", name) == pytest.approx(column(tmp_path / "whole", name), rel=1e-4)
    if "--ep" in flags:
        assert max(read) <= 0.33 * everything


def _train_on_the_stand_in(arguments, is_large):
    shards.SHARD_BYTES = 400
    with mock.patch("sennit.data.mix.Mix.is_large", is_large):
        return run_on_stand_in(arguments)


@pytest.mark.slow
def test_on_the_cuda_path_a_ranks_own_rows_cost_no_host_synchronization(tmp_path):
    inputs = write_inputs(tmp_path)
    waits = {}
    for name, is_large in (("own", True), ("whole", False)):
        line = command(inputs, tmp_path / name, "--ep", "2", "--steps", "3", "--batch", "6")
        results = on_ranks(_train_on_the_stand_in, 2, line, is_large)
        assert replay([calls for calls, _ in results])
        waits[name] = [len(step) for _, steps in results for step in steps]
    assert waits["own"] == waits["whole"]
    assert column(tmp_path / "own", "loss") == pytest.approx(column(tmp_path / "whole", "loss"), rel=2**-8)
