"""Checkpoints load in any layout, resume exactly, and survive damage."""

import itertools
import json
import logging
import pickle
import resource
import signal
import zlib
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import reference
import sennit
from checkpoint_cases import adam, start, whole_state
from families import BALANCED, ragged_batch, tiny_model
from harness import on_ranks
from own_models import OwnModel
from parity import record
from sennit.files.checkpoint.folder import describe, list_checkpoints
from sennit.files.export import export_checkpoint

BATCHES = [ragged_batch(4, 6 + seed, seed) for seed in range(4)]
TIED = partial(tiny_model, "mixtral", num_local_experts=5, tie_word_embeddings=True, num_hidden_layers=3, **BALANCED)
FIXTURE = Path(__file__).parents[1] / "fixtures/format-1"


def train_and_save(make_model, folder, options):
    states = []
    for name, make_optimizer in (("adam", adam), ("sgd", reference.sgd)):
        engine = start(make_model, make_optimizer, **options)
        for batch in BATCHES[:2]:
            engine.step(batch)
        engine.save(folder / name, extra={"place": (2, "rows")})
        states.append(whole_state(engine))
    return states[0]


def load_and_train(make_model, folder, options):
    engine = start(make_model, scrambled=True, **options)
    assert engine.load(folder / "adam") == {"place": (2, "rows")} and engine.steps == 2
    other = start(make_model, reference.sgd, scrambled=True, **options)
    other.load(folder / "sgd")
    return whole_state(engine), record(other, BATCHES[2:])


def train_unbroken(make_model, options):
    return record(start(make_model, reference.sgd, **options), BATCHES)[2:]


@pytest.mark.parametrize(
    ("make_model", "objective", "saved", "loaded"),
    [
        (TIED, {}, (4, {"ep": 2, "tp": 2, "pp": 2, "zero": 1}), (3, {"ep": 3, "zero": 3})),
        (TIED, {}, (3, {"zero": 2}), (6, {"ep": 2, "tp": 2, "pp": 3, "zero": 0})),
        (partial(tiny_model, "gpt_oss"), {}, (4, {"ep": 2, "zero": 0}), (1, {})),
        (OwnModel, {"balance": "bias"}, (4, {"ep": 4}), (4, {"ep": 2, "pp": 2, "zero": 3})),
    ],
)
@pytest.mark.sweep(6)
def test_saved_in_one_layout_and_loaded_in_another(tmp_path, make_model, objective, saved, loaded):
    before = on_ranks(train_and_save, saved[0], make_model, tmp_path, saved[1] | objective)[0]
    after, steps = on_ranks(load_and_train, loaded[0], make_model, tmp_path, loaded[1] | objective)[0]
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert any(moment.any() for name, moment in before.items() if "experts" in name and name.endswith("exp_avg"))
    if objective:
        expected = train_unbroken(make_model, objective)
    else:
        model = make_model()
        expected = reference.train(model, reference.sgd(model), BATCHES)[2:]
    reference.assert_equal_steps(steps, expected)


def resume_with_dropout(folder, options):
    make_model = partial(TIED, attention_dropout=0.3, router_jitter_noise=0.1)
    unbroken = start(make_model, **options)
    unbroken._step.updater.scale.value = 2.0**20 if "precision" in options else 1.0
    for number, batch in enumerate(BATCHES):
        if number == 2:
            unbroken.save(folder, background=True)
        unbroken.step(batch)
    unbroken.wait_for_save()
    resumed = start(make_model, scrambled=True, **options)
    resumed.load(folder)
    for batch in BATCHES[2:]:
        resumed.step(batch)
    torch.testing.assert_close(whole_state(resumed), whole_state(unbroken), rtol=0, atol=0)
    assert resumed.loss_scale == unbroken.loss_scale


@pytest.mark.parametrize("options", [{"ep": 2, "pp": 2}, {"tp": 2, "zero": 3, "precision": "fp16"}])
@pytest.mark.sweep(2)
def test_a_run_resumed_from_a_background_save_is_bit_equal(tmp_path, options):
    on_ranks(resume_with_dropout, 4, tmp_path, options)


@pytest.mark.parametrize("kind", [torch.optim.Adafactor, torch.optim.NAdam, torch.optim.Adagrad])
def test_other_optimizers(tmp_path, kind):
    first, second = (start(TIED, lambda model: kind(model.parameters()), scrambled) for scrambled in (False, True))
    first.step(BATCHES[0])
    first.save(tmp_path)
    second.load(tmp_path)
    assert first.step(BATCHES[1]) == second.step(BATCHES[1])
    torch.testing.assert_close(second.full_parameters(), first.full_parameters(), rtol=0, atol=0)


def small_model():
    """On two ranks, the last weight leaves one an empty shard, and the first bias leaves each one element."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 2), nn.Linear(2, 32), nn.Linear(32, 1))
    model.gain = nn.Parameter(torch.tensor(1.5))
    model.register_forward_hook(lambda module, _, output: output * module.gain)
    return model


def by_layer(order, rates=(0.1, 0.2, 0.3)):
    return lambda model: torch.optim.SGD([{"params": model[n].parameters(), "lr": rates[n]} for n in order])


def rates_of(engine):
    return [group["lr"] for group in engine._step.updater.optimizer.param_groups]


def test_groups_get_their_own_settings_in_any_order(tmp_path):
    start(small_model, by_layer([0, 1, 2])).save(tmp_path)
    other = start(small_model, by_layer([2, 0, 1], rates=(9, 9, 9)))
    other.load(tmp_path)
    assert rates_of(other) == [0.3, 0.1, 0.2]

    def regrouped(model):
        groups = [model[0].weight, model[1].weight], [model[0].bias], [model[2].bias]
        return torch.optim.SGD([{"params": group} for group in groups])

    with pytest.raises(sennit.ModelError, match=r"0\.weight and 1\.weight share a parameter group"):
        start(small_model, regrouped).load(tmp_path)


def test_groups_saved_without_names_go_by_their_settings_or_else_by_order(tmp_path, caplog):
    path = start(small_model, by_layer([0, 1, 2])).save(tmp_path)
    state = torch.load(path / "state.pt")
    del state["optimizer"]["members"]
    torch.save(state, path / "state.pt")
    files = describe(file for file in path.iterdir() if file.name != "manifest.json")
    (path / "manifest.json").write_text(json.dumps({"format": 1, "files": files}))
    reordered, changed = start(small_model, by_layer([2, 0, 1])), start(small_model, by_layer([0, 1, 2], (0.2, 0.3, 1)))
    reordered.load(tmp_path)
    assert rates_of(reordered) == [0.3, 0.1, 0.2] and "go by order" not in caplog.text
    changed.load(tmp_path)
    assert rates_of(changed) == [0.1, 0.2, 0.3] and "go by order" in caplog.text


class Counting(torch.optim.Optimizer):
    """Its counters have the shapes of a bias, and of a rank's part of that."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for weight in (weight for weight in self.param_groups[0]["params"] if weight.grad is not None):
            fresh = {"count": torch.zeros(1), "powers": torch.ones(2), "sum": torch.zeros_like(weight), "calls": 0}
            state = self.state[weight] = self.state[weight] or fresh
            state["calls"] += 1
            powers, count = state["powers"].mul_(torch.tensor([0.9, 0.5])), state["count"].add_(1).item()
            weight -= state["sum"].add_(weight.grad) * 0.01 * (powers[0] - powers[1]) / (count + state["calls"])


def train_small(kind, folder, zero, loads):
    """Two steps, a checkpoint, and the weights after a third."""
    batch = {"input": torch.arange(16.0).view(4, 4) / 16}
    hooks = {"loss_fn": lambda output, _: output.square().sum(), "count_fn": lambda batch: len(batch["input"])}
    engine = start(small_model, lambda model: kind(model.parameters()), zero=zero, **hooks)
    if loads:
        engine.load(folder)
    else:
        engine.step(batch), engine.step(batch), engine.save(folder)
    engine.step(batch)
    return engine.full_parameters()


def resume_small(folder):
    for number, kind in enumerate([partial(torch.optim.Adagrad, lr_decay=0.5), Counting, torch.optim.ASGD]):
        for saved, loaded in ((1, 0), (0, 1)):
            unbroken = train_small(kind, folder / f"{number}-{saved}", saved, loads=False)
            torch.testing.assert_close(train_small(kind, folder / f"{number}-{saved}", loaded, loads=True), unbroken)


def test_counters_survive_empty_shards_and_shapes_like_their_own(tmp_path):
    on_ranks(resume_small, 2, tmp_path)


def test_a_background_save_leaves_cuda_alone(tmp_path, monkeypatch):
    engine, touched = start(small_model), []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    for name in ("_lazy_init", "current_stream", "current_device"):
        monkeypatch.setattr(torch.cuda, name, lambda *_, name=name: touched.append(name))
    path = engine.save(tmp_path, background=True)
    engine.wait_for_save()
    assert path.exists() and not touched


@pytest.fixture
def saved_thrice(tmp_path):
    engine = start(TIED)
    for number, batch in enumerate(BATCHES[:3]):
        engine.step(batch)
        engine.save(tmp_path, extra={"number": number}, keep=2)
    return engine


def test_the_newest_are_kept_and_nothing_is_overwritten(tmp_path, saved_thrice):
    assert sorted(path.name for path in tmp_path.iterdir()) == ["000002-step-2", "000003-step-3"]
    assert saved_thrice.load(tmp_path / "000002-step-2") == {"number": 1}
    assert saved_thrice.save(tmp_path, extra={"number": 9}).name == "000004-step-2"
    assert saved_thrice.load(tmp_path) == {"number": 9}


DAMAGE = {
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:-10]),
    "changed": lambda file: file.write_bytes(file.read_bytes()[::-1]),
    "lost": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["__0_0.distcp", ".metadata", "state.pt", "manifest.json"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path, saved_thrice, caplog, name, damage):
    newest, older = list_checkpoints(tmp_path)
    DAMAGE[damage](newest / name)
    with caplog.at_level(logging.WARNING):
        assert saved_thrice.load(tmp_path) == {"number": 1}
    assert f"{newest} is damaged ({name}" in caplog.text
    DAMAGE[damage](older / name)
    with pytest.raises(sennit.StorageError, match="no usable checkpoint"):
        saved_thrice.load(tmp_path)


def test_a_damaged_checkpoint_does_not_count_towards_keep(tmp_path, saved_thrice):
    DAMAGE["changed"](tmp_path / "000003-step-3/__0_0.distcp")
    for expected in ([4, 3, 2], [5, 4]):
        saved_thrice.save(tmp_path, keep=2)
        assert [int(path.name[:6]) for path in list_checkpoints(tmp_path)] == expected


def test_a_flipped_bit_in_the_format_is_damage_and_a_newer_format_is_not(tmp_path, saved_thrice):
    file = tmp_path / "000003-step-3/manifest.json"
    written = file.read_bytes()
    manifest = {key: value for key, value in json.loads(written).items() if key != "checksum"}
    for content, bit in itertools.product((written, json.dumps(manifest).encode()), range(8)):
        file.write_bytes(content.replace(b'"format": 1', b'"format": ' + bytes([ord("1") ^ (1 << bit)])))
        assert saved_thrice.load(tmp_path, optimizer=False) == {"number": 1}
    manifest["format"] = 3
    file.write_text(json.dumps(manifest | {"checksum": zlib.crc32(json.dumps(manifest, sort_keys=True).encode())}))
    with pytest.raises(sennit.StorageError, match=r"format 3.*Upgrade"):
        saved_thrice.load(tmp_path)


def run_out_of_room(folder, background):
    engine = start(TIED, ep=2)
    engine.save(folder, extra={"whole": True}, keep=1)
    engine.step(BATCHES[0])
    if engine.rank == 1:
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    with pytest.raises(sennit.StorageError, match=r"disk full.*untouched"):
        engine.save(folder, keep=1, background=background)
        engine.wait_for_save()
    assert engine.load(folder) == {"whole": True}


@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_on_one_rank_stops_all_and_loses_nothing(tmp_path, background):
    on_ranks(run_out_of_room, 2, tmp_path, background)
    assert [path.name for path in tmp_path.iterdir()] == ["000001-step-0"]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", [".metadata", "state.pt"])
def test_loading_runs_no_code(tmp_path, saved_thrice, name):
    path = list_checkpoints(tmp_path)[0]
    with (path / name).open("wb") as file:
        (torch.save if name == "state.pt" else pickle.dump)(Touch(tmp_path / "ran"), file)
    manifest = json.loads((path / "manifest.json").read_text())
    manifest["files"] |= describe([path / name])
    (path / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(sennit.StorageError, match="was not loaded"):
        saved_thrice.load(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_what_does_not_fit_is_refused(tmp_path, saved_thrice):
    with pytest.raises(sennit.ModelError, match=r"another model: .*gate.weight is \[5, 32\] there, and \[8, 32\] here"):
        start(partial(TIED, num_local_experts=8)).load(tmp_path)
    other = start(TIED, reference.sgd)
    with pytest.raises(sennit.ModelError, match=r"AdamW.*SGD.*optimizer=False"):
        other.load(tmp_path)
    other.load(tmp_path, optimizer=False)
    torch.testing.assert_close(other.full_parameters(), saved_thrice.full_parameters(), rtol=0, atol=0)
    with pytest.raises(sennit.OptionError, match="only numbers"):
        other.save(tmp_path, extra={"object": Touch(tmp_path)})


def save_and_export(make_model, folder):
    engine = start(make_model, ep=2, pp=2)
    engine.step(BATCHES[0])
    engine.save(folder / "checkpoints")
    engine.export(folder / "direct", "bf16")


@pytest.mark.parametrize("make_model", [TIED, partial(tiny_model, "deepseek_v3"), OwnModel])
@pytest.mark.sweep(2)
def test_one_process_exports_what_the_engine_would(tmp_path, make_model):
    on_ranks(save_and_export, 4, make_model, tmp_path)
    export_checkpoint(tmp_path / "checkpoints", tmp_path / "later", "bf16")
    direct, later = (
        {file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("direct", "later")
    )
    assert later == direct


def train_on_from_format_1():
    config = transformers.AutoConfig.from_pretrained(FIXTURE)
    engine = start(partial(transformers.AutoModelForCausalLM.from_config, config), ep=2, balance="bias")
    expected = engine.load(FIXTURE)
    assert engine.steps == 2
    assert [engine.step(expected["batch"]).loss for _ in range(3)] == pytest.approx(expected["next_losses"], rel=1e-5)


def test_format_1_still_opens(tmp_path):
    """The fixture was saved by 4 ranks with ep=2, tp=2, pp=2. It holds the losses that followed. Never remake it."""
    on_ranks(train_on_from_format_1, 2)
    export_checkpoint(FIXTURE, tmp_path)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path).config.model_type == "glm4_moe"
