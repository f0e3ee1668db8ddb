"""`sennit prune` beside stock transformers in one process: its scores, its losses and the model that it writes."""

import gc
import json
import weakref
from unittest import mock

import pytest
import torch

from families import MOE
from harness import on_ranks
from pruning_cases import load_stock, prune_line, record, stock_loss, stock_scores, write_data, write_model
from runs import contents, weights
from sennit.cli import main
from sennit.files.entries import Entry
from sennit.pruning import pruner

LAYOUTS = [
    (2, "--ep 2"),
    (3, "--ep 3 --zero 3"),
    (2, "--tp 2 --ep 2"),
    (2, "--pp 2 --micro-batch 1"),
    (2, "--cp 2 --ep 2"),
    (2, "--zero 3 --offload weights"),
    (2, "--pp 2 --schedule interleaved"),
    (4, "--pp 2 --tp 2 --ep 2"),
    (4, "--cp 2 --ep 4 --zero 2"),
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    """It has two groups of experts, selection biases, a shared expert and a dense first layer."""
    return write_model("glm4_moe", tmp_path_factory.mktemp("grouped"), num_hidden_layers=4)


@pytest.fixture(scope="module")
def pruned_alone(grouped, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("alone")
    assert main(prune_line(grouped, data, "--keep", 4, "--sizes", 4, "--out", out)) == 0
    return out


def assert_scores_are(expected, out):
    layers = record(out)["layers"]
    assert layers.keys() == expected.keys()
    for path, (reap, frequency) in expected.items():
        assert layers[path]["frequency"] == frequency
        assert layers[path]["reap"] == pytest.approx(reap, rel=1e-4)


@pytest.mark.parametrize("family", MOE)
@pytest.mark.sweep(8)
def test_scores_losses_and_weights_are_those_of_stock_transformers(family, data, tmp_path, capsys):
    model, out = write_model(family, tmp_path / "model"), tmp_path / "out"
    assert main(prune_line(model, data, "--keep", 4, "--out", out)) == 0
    whole, smaller = load_stock(model), load_stock(out)
    assert_scores_are(stock_scores(whole), out)

    losses = record(out)["held_out_loss"]
    assert list(losses) == ["8", "6", "4"] and abs(losses["4"] - losses["8"]) > 1e-4
    assert [losses["8"], losses["4"]] == pytest.approx([stock_loss(whole), stock_loss(smaller)], abs=1e-5)
    row = [line.split() for line in capsys.readouterr().out.splitlines() if line.split()[0] == "4"]
    assert row == [["4", f"{smaller.num_parameters():,}", f"{losses['4']:.4f}", f"{losses['4'] - losses['8']:+.4f}"]]

    layers = {path.rpartition(".")[0]: layer for path, layer in record(out)["layers"].items()}
    for name, tensor in smaller.state_dict().items():
        before = whole.state_dict()[name]
        if before.shape != tensor.shape:
            before = before[next(layer["kept"] for block, layer in layers.items() if name.startswith(f"{block}."))]
        assert torch.equal(tensor, before), name


@pytest.mark.parametrize("packing", ["--packing", "--no-packing"])
@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
@pytest.mark.sweep(9)
def test_any_layout_writes_the_same_model(ranks, layout, packing, grouped, data, pruned_alone, tmp_path):
    # Three rows at a time leave some ranks and stages with filler rows.
    line = prune_line(grouped, data, "--keep", 4, "--sizes", 4, "--out", tmp_path, "--batch", 3, packing)
    assert main([*line, "--nproc", str(ranks), *layout.split()]) == 0
    alone = record(pruned_alone)
    assert_scores_are({path: (it["reap"], it["frequency"]) for path, it in alone["layers"].items()}, tmp_path)
    assert record(tmp_path)["held_out_loss"] == pytest.approx(alone["held_out_loss"], abs=1e-5)
    found, expected = (
        {path.name: value for path, value in contents(folder).items() if path.name != "pruning.json"}
        for folder in (tmp_path, pruned_alone)
    )
    assert found == expected


def test_each_group_keeps_its_best_experts(grouped, pruned_alone):
    scores = stock_scores(load_stock(grouped))
    assert_scores_are(scores, pruned_alone)
    for path, (reap, _) in scores.items():
        best = torch.tensor(reap).view(2, 4).topk(2).indices + torch.tensor([[0], [4]])
        assert record(pruned_alone)["layers"][path]["kept"] == sorted(best.flatten().tolist())
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (grouped, pruned_alone))
    assert after == before | {"n_routed_experts": 4}


@pytest.mark.slow
def test_the_other_scores_keep_other_experts(data, tmp_path):
    model = write_model("mixtral", tmp_path / "model")
    kept = {}
    for flags in ("reap", "frequency", "random", "random --seed 1"):
        out = tmp_path / flags
        assert main(prune_line(model, data, "--keep", 3, "--sizes", 3, "--out", out, "--score", *flags.split())) == 0
        assert record(out)["held_out_loss"]["3"] == pytest.approx(stock_loss(load_stock(out)), abs=1e-5)
        kept[flags] = [layer["kept"] for layer in record(out)["layers"].values()]
    assert len(set(map(repr, kept.values()))) == 4
    for experts, (_, tokens) in zip(kept["frequency"], stock_scores(load_stock(model)).values(), strict=True):
        assert sorted(tokens[expert] for expert in experts) == sorted(tokens)[-3:]


def _watch_memory(line):
    """On a rank: the bytes of each model that it lays out, and of its largest read. No two models live at once."""
    held, reads, earlier = [], [], []
    parallelize, read = pruner.parallelize, Entry.read

    def laid_out(*args, **keywords):
        assert not any(master() is not None for master in earlier)
        engine = parallelize(*args, **keywords)
        masters = [weight.master for weight in engine.rank_state.weights if weight.held and weight.is_parameter]
        earlier.extend(map(weakref.ref, masters))
        held.append(sum(master.nbytes for master in masters))
        return engine

    def counted(entry, rows=None):
        values = read(entry, rows)
        reads.append(values.nbytes)
        return values

    gc.disable()
    with mock.patch.object(pruner, "parallelize", laid_out), mock.patch.object(Entry, "read", counted):
        assert main(line) == 0
    return held, max(reads)


@pytest.mark.parametrize("layout", ["--ep 2", "--zero 3", "--pp 2", "--tp 2 --ep 2"])
@pytest.mark.sweep(4)
def test_no_rank_holds_the_whole_model(layout, data, tmp_path):
    model = write_model("mixtral", tmp_path / "model", intermediate_size=256, num_hidden_layers=4)
    line = prune_line(model, data, "--keep", 4, "--sizes", 4, "--out", tmp_path / "out", *layout.split())
    results = on_ranks(_watch_memory, 2, line)
    sizes = [sum(tensor.nbytes for tensor in weights(folder).values()) for folder in (model, tmp_path / "out")]
    for held, largest_read in results:
        assert len(held) == 2 and all(mine < 0.55 * size for mine, size in zip(held, sizes, strict=True))
        assert largest_read < 0.05 * sizes[1]
    assert max(file.stat().st_size for file in (tmp_path / "out").glob("*.safetensors")) < 0.3 * sizes[1]


@pytest.mark.slow
def test_without_held_out_data_or_a_folder_it_holds_a_part_out_and_only_shows(grouped, data, capsys):
    before = contents(grouped)
    assert (
        main(
            [
                "prune",
                str(grouped),
                str(data / "scored.jsonl"),
                "--cache-dir",
                str(data / "cache"),
                "--rendered",
                "--sizes=6",
            ]
        )
        == 0
    )
    *_, whole, smaller, last = capsys.readouterr().out.splitlines()
    assert (whole.split()[0], smaller.split()[0]) == ("8", "6") and last.startswith("Nothing was written.")
    assert contents(grouped) == before


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--keep 5", 2, "from 1 of 2 groups, which must stay equal in size. Use a multiple of 2 from 4 to 6."),
        ("--keep 8", 2, "--keep 8 is not possible"),
        ("--sizes 6,2", 2, "--sizes 2 is not possible"),
        ("--keep 0", 2, "keep=0 must be a whole number"),
        ("--out {new}", 2, "--out needs --keep"),
        ("--keep 4 --quantize nf4", 2, "--quantize is for training"),
        ("--keep 4 --out {model}", 1, "Nothing is overwritten"),
        ("--keep 4 --out {model}/config.json/under", 1, "Not a directory"),
    ],
)
def test_bad_requests_are_refused_before_any_work(flags, status, message, grouped, data, tmp_path, capsys):
    before = contents(grouped)
    with mock.patch.object(pruner, "parallelize", side_effect=AssertionError):
        assert main(prune_line(grouped, data, *flags.format(model=grouped, new=tmp_path / "new").split())) == status
    assert message in capsys.readouterr().err
    assert contents(grouped) == before and not any(tmp_path.iterdir())


def test_groups_too_small_for_the_router_are_refused(data, tmp_path, capsys):
    # A group is rated by its two best experts.
    model = write_model("glm4_moe", tmp_path, n_group=4, topk_group=2)
    assert main(prune_line(model, data, "--keep", 4)) == 2
    assert "--keep 4 is too few for the routers" in capsys.readouterr().err


@pytest.mark.slow
def test_every_rank_gets_a_refusal(data, tmp_path):
    model = write_model("llama", tmp_path)
    assert on_ranks(main, 2, prune_line(model, data, "--keep", 4)) == [1, 1]
