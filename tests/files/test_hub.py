"""All ranks get one commit of a Hub model, and do not each ask about each file. The Hub is a mock in the process."""

import hashlib
import importlib
import os
import shutil
from collections import Counter
from unittest import mock

import huggingface_hub
import pytest
import torch
import torch.distributed as dist
import transformers

import reference
import sennit
from families import tiny_model
from harness import on_ranks
from sennit.train.demo import write_untrained_model
from sennit.train.target import open_target

NAME, OLD, NEW = "owner/model", "a" * 40, "b" * 40


@pytest.fixture(scope="module")
def commits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commits")
    write_untrained_model(folder / OLD, hidden_size=32, moe_intermediate_size=16)
    tiny_model("mixtral").save_pretrained(folder / OLD, max_shard_size="64KB")
    shutil.copytree(folder / OLD, folder / NEW)
    tiny_model("mixtral", initializer_range=0.2).save_pretrained(folder / NEW, max_shard_size="64KB")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / OLD)
    tokenizer.add_tokens(["pushed later"])
    tokenizer.save_pretrained(folder / NEW)
    return folder


def mock_hub(commits, cache, moved):
    """The main branch moves as soon as anyone has asked where it is. Returns the list of this rank's requests."""
    requests = []
    http = importlib.import_module(type(huggingface_hub.get_session()).__module__.partition(".")[0])

    def respond(request):
        if huggingface_hub.is_offline_mode():
            raise huggingface_hub.errors.OfflineModeIsEnabled  # As the client that this one replaces does.
        requests.append((request.method, request.url.path))
        if not request.url.path.startswith(f"/{NAME}/resolve/"):
            return http.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        commit, file = request.url.path.split("/", 5)[4:]
        if commit == "main":
            commit = NEW if moved.exists() else OLD
            moved.touch()
        if not (commits / commit / file).exists():
            return http.Response(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        content = (commits / commit / file).read_bytes()
        headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(content).hexdigest()}
        return http.Response(200, headers=headers, content=content)

    huggingface_hub.set_client_factory(lambda: http.Client(transport=http.MockTransport(respond)))
    huggingface_hub.constants.HF_HUB_CACHE = str(cache)
    huggingface_hub.constants.HF_HUB_OFFLINE = False
    huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN = True
    return requests


def open_before_any_group():
    with mock.patch.object(dist, "is_initialized", lambda: False):
        return sennit.open_model(NAME)


def open_everywhere(commits, folder, shares_cache, torchrun_port):
    requests = mock_hub(commits, folder / f"cache-{0 if shares_cache else dist.get_rank()}", folder / "moved")
    if torchrun_port:
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(torchrun_port))
    model = open_before_any_group() if torchrun_port else sennit.open_model(NAME)
    assert model.config.initializer_range == 0.1
    assert "pushed later" not in open_target(model, NAME, None, False, None, 8).tokenizer.get_vocab()
    loaded = sennit.parallelize(model, reference.sgd(model), ep=2).full_parameters()
    torch.testing.assert_close(loaded, dict(tiny_model("mixtral").named_parameters()), rtol=0, atol=0)

    huggingface_hub.constants.HF_HUB_OFFLINE = True
    with mock.patch.dict(os.environ, TORCHELASTIC_USE_AGENT_STORE="False"):
        assert open_before_any_group().config.initializer_range == 0.1
    return requests


@pytest.mark.parametrize("under_torchrun", [False, True])
def test_one_rank_asks_and_all_use_that_commit_also_offline(commits, tmp_path, under_torchrun):
    store, caches = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False), 1 + under_torchrun
    by_rank = on_ranks(open_everywhere, 2, commits, tmp_path, caches == 1, under_torchrun and store.port)
    requests = Counter(request for each in by_rank for request in each)
    assert [(path, count) for (method, path), count in requests.items() if "main" in path and method == "HEAD"] == [
        (f"/{NAME}/resolve/main/config.json", 1)
    ]
    about_shards = [count for (_, path), count in requests.items() if "-of-" in path]
    assert len(about_shards) > 2 and set(about_shards) == {caches}


def open_in_turn(commits, folder):
    mock_hub(commits, folder / "cache", folder / "moved")
    for rank in range(2):
        if rank == dist.get_rank():
            model = open_before_any_group()
        dist.barrier()
    with pytest.raises(sennit.ModelError, match=f"commit {OLD}, but rank 1 at {NEW}"):
        sennit.parallelize(model, reference.sgd(model))
    # With a process group, opening is still no collective.
    if dist.get_rank() == 1:
        assert sennit.open_model(NAME).config.initializer_range == 0.2


def test_ranks_that_could_not_agree_are_refused(commits, tmp_path):
    on_ranks(open_in_turn, 2, commits, tmp_path)
