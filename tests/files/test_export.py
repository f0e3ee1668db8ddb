"""Each rank writes its own share of an export, in small files, and a slow disk does not end the run."""

import json
import os
import time

import peft
import pytest
import torch
import torch.distributed as dist
from safetensors import SafetensorError

import reference
import sennit
from families import MOE, ragged_batch, tiny_model
from harness import on_ranks
from runs import contents, weights
from sennit.core.heartbeat import Heartbeat
from sennit.files import shards, writers
from sennit.files.checkpoint import tensors
from sennit.files.export import export_checkpoint
from sennit.model.lora import add_lora

# Two of the tiny DeepSeek's experts, in bf16.
SMALL = 4096


def start(model, **options):
    return sennit.parallelize(model, reference.sgd(model), **options)


def assert_same_files(folder, expected):
    found = weights(folder)
    torch.testing.assert_close(found, weights(expected), rtol=0, atol=0)
    assert json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"].keys() == found.keys()


@pytest.mark.parametrize("family", MOE)
def test_small_files_hold_what_save_pretrained_writes(family, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_BYTES", 3 * SMALL)
    tiny_model(family).save_pretrained(tmp_path / "stock")
    start(tiny_model(family)).export(tmp_path / "out")
    assert_same_files(tmp_path / "out", tmp_path / "stock")


def export_and_watch(folder, options, is_shared):
    """What this rank wrote to each file, and the types that it sent."""
    written, sent, save, send = [], set(), writers.save_file, dist.send
    engine = start(tiny_model("deepseek_v3"), **options)
    engine.save(folder / "checkpoints")
    shards.SHARD_BYTES = SMALL
    writers.save_file = lambda tensors, *rest: written.append(tensors) or save(tensors, *rest)
    dist.send = lambda tensor, *rest, **more: sent.add((tensor.dtype, tensor.ndim)) or send(tensor, *rest, **more)
    if engine.rank and not is_shared:
        (folder := folder / f"disk-{engine.rank}").mkdir()
    os.chdir(folder)
    engine.export("out", "bf16")
    return written, sent


@pytest.mark.parametrize(("options", "is_shared"), [({"ep": 2}, True), ({"ep": 2}, False), ({"zero": 3}, True)])
def test_each_rank_writes_its_share_in_the_exports_type(tmp_path, monkeypatch, options, is_shared):
    (first, _), (second, sent) = on_ranks(export_and_watch, 2, tmp_path, options, is_shared)
    assert {dtype for dtype, ndim in sent if ndim > 1} == {torch.bfloat16}
    assert max(sum(tensor.nbytes for tensor in file.values()) for file in first + second) <= SMALL
    assert bool(second) == is_shared and not list(tmp_path.glob("disk-*/*"))
    if is_shared and "ep" in options:
        experts = {int(name.split(".")[5]) for file in second for name in file if ".experts." in name}
        assert experts == {4, 5, 6, 7}
    monkeypatch.setattr(shards, "SHARD_BYTES", SMALL)
    export_checkpoint(tmp_path / "checkpoints", tmp_path / "alone", "bf16")
    assert sorted(contents(tmp_path / "out").values()) == sorted(contents(tmp_path / "alone").values())


def merge_moved_experts(folder):
    model = add_lora(tiny_model("mixtral"), 2)
    engine = start(model, ep=2, rebalance_every=1)
    for seed in range(3):
        engine.step(ragged_batch(4, 8, seed))
    engine.export(folder / "adapter")
    shards.SHARD_BYTES = 3 * SMALL
    engine.export(folder / "merged", merge=True)


def test_an_adapter_is_merged_into_runs_of_experts(tmp_path):
    on_ranks(merge_moved_experts, 2, tmp_path)
    peft.PeftModel.from_pretrained(tiny_model("mixtral"), tmp_path / "adapter").merge_and_unload().save_pretrained(
        tmp_path / "expected"
    )
    torch.testing.assert_close(weights(tmp_path / "merged"), weights(tmp_path / "expected"))


def fail_on_rank_one(folder):
    def fail(*_):
        raise SafetensorError("No space left on device")

    engine = start(tiny_model("mixtral"), ep=2)
    if engine.rank == 1:
        writers.save_file = fail
    with pytest.raises(sennit.StorageError, match="disk full"):
        engine.export(folder, overwrite=True)


def test_a_failure_on_another_rank_changes_nothing(tmp_path):
    tiny_model("mixtral").save_pretrained(tmp_path)
    before = contents(tmp_path)
    on_ranks(fail_on_rank_one, 2, tmp_path)
    assert contents(tmp_path) == before


def write_to_a_slow_disk(folder):
    """Rank 0's save and export each take longer than the timeout, while rank 1 has nothing to do but wait."""

    def slowed(function, seconds):
        return lambda *arguments: time.sleep(seconds) or function(*arguments)

    engine, heartbeat = start(tiny_model("mixtral"), zero=0), Heartbeat(rank_timeout=30, step_timeout=2)
    writers.save_file = slowed(writers.save_file, 0.5)
    tensors._SavePlanner.resolve_data = slowed(tensors._SavePlanner.resolve_data, 0.12)
    with heartbeat.beating():
        for write in (engine.save, engine.export):
            heartbeat.progress()
            began = time.monotonic()
            write(folder)
            assert time.monotonic() - began > 2


def test_a_save_and_an_export_may_outlast_the_step_timeout(tmp_path):
    on_ranks(write_to_a_slow_disk, 2, tmp_path)
