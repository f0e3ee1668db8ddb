"""`sennit plan`, and `sennit train --auto`. benchmarks/plan.py compares its peaks with measured ones."""

import json
import logging
import re
import tomllib
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sennit
from families import ragged_batch, tiny_config
from harness import on_ranks
from releases import release_config
from runs import column, command, write_inputs
from sennit.cli import main
from sennit.core.layout import Layout
from sennit.model.lora import add_lora
from sennit.options import Options
from sennit.plan.anatomy import Anatomy
from sennit.plan.listing import layout_flags
from sennit.plan.search import best_layouts, estimate
from sennit.plan.timing import _share_between_hosts
from sennit.plan.workload import USABLE, Speeds, Workload, parse_bytes, parse_tokens

CONFIG = {"num_hidden_layers": 3, "tie_word_embeddings": True}


def opened(lora=False, family="qwen2_moe"):
    model = sennit.open_model(tiny_config(family, **CONFIG))
    return add_lora(model, 2) if lora else model


def task_for(ranks, ranks_per_host=8, seq_len=12):
    return Workload(ranks, ranks_per_host, 2**30, 8, seq_len, "cpu", Speeds.usual("cpu", "fp32"))


def estimated(ranks, lora=False, ranks_per_host=8, **settings):
    task, options = task_for(ranks, ranks_per_host), Options(**settings)
    return estimate(Anatomy(opened(lora), task, options, torch.float32), task, options)


def state_bytes(lora, options):
    model = opened(lora)
    optimizer = torch.optim.AdamW(model.parameters())
    engine = sennit.parallelize(model, optimizer, **options)
    engine.step(ragged_batch(8, 12))
    masters = sum(master.nbytes for master in optimizer.param_groups[0]["params"])
    return masters, sum(state["exp_avg"].nbytes * 2 for state in optimizer.state.values())


@pytest.mark.parametrize(
    ("ranks", "lora", "options"),
    [(3, False, {"ep": 3}), (4, False, {"pp": 2, "tp": 2, "zero": 3}), (4, True, {"tp": 2, "ep": 2, "zero": 2})],
)
@pytest.mark.sweep(2)
def test_the_state_is_the_engines_to_the_byte(ranks, lora, options):
    step, real = estimated(ranks, lora, **options).step, on_ranks(state_bytes, ranks, lora, options)
    for stage, pieces in enumerate(step.anatomy.ranks(step.options)):
        holdings = list(map(step.holding, pieces))
        planned = sum(each.stored for each in holdings), sum(each.moments for each in holdings)
        assert planned == real[stage * ranks // step.options.pp]


def test_every_layout_obeys_the_engines_rules():
    task, options = task_for(24, 24), Options()
    found = best_layouts(Anatomy(opened(), task, options, torch.float32), task, options, 1000)
    assert [each.seconds for each in found] == sorted(each.seconds for each in found)
    degrees = {axis: {each.choice[axis] for each in found} for axis in ("tp", "pp", "ep")}
    assert degrees == {"tp": {1, 2, 4}, "pp": {1, 2, 3}, "ep": {1, 2, 3, 4, 6, 8}}


def test_the_activations_are_what_autograd_keeps():
    model, kept = sennit.open_model(tiny_config("llama", attn_implementation="eager")), {}
    (block, _) = Anatomy(model, task_for(1, seq_len=60), Options(), torch.float32).blocks
    real = type(model)(model.config)
    hidden = torch.zeros(1, 60, 32, requires_grad=True)
    angles = real.model.rotary_emb(hidden, torch.arange(60)[None])

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        real.model.layers[0](hidden, position_embeddings=angles)
    for tensor in (*real.parameters(), *angles):
        kept.pop(tensor.untyped_storage().data_ptr(), None)
    assert block.kept.whole + block.kept.split == pytest.approx(sum(each.nbytes() for each in kept.values()), rel=0.01)


def test_traffic_and_the_bubble():
    size = 4 * sum(parameter.numel() for parameter in opened().parameters())
    near, far = estimated(2), estimated(2, ranks_per_host=1)
    assert near.inside == far.between == pytest.approx(size, rel=0.01) and near.between == far.inside == 0
    assert estimated(3, pp=3, micro_batch=1).bubble == 2 / (8 + 2)


@given(st.integers(0, 5), st.integers(0, 5))
def test_tokens_leave_the_host_for_the_ranks_that_are_elsewhere(log_ep, log_host):
    ep, host = 2**log_ep, 2**log_host
    expected = max(0, ep - host) / max(1, ep - 1)
    assert _share_between_hosts(Layout(32, ep=ep), "ep", host) == pytest.approx(expected)


@pytest.mark.parametrize(("text", "size"), [("80GiB", 80 * 2**30), (" 1.5 gb", 15 * 10**8), ("512M", 2**29)])
def test_sizes_as_people_type_them(text, size):
    assert parse_bytes(text) == size


def test_when_nothing_fits_what_is_named_does(tmp_path, capsys):
    tiny_config("mixtral", hidden_size=256, intermediate_size=512).save_pretrained(tmp_path)

    def plan(ranks, memory):
        return main(["plan", str(tmp_path), "--ranks", ranks, "--memory", memory, "--batch", "8", *plain])

    plain = ["--offload", "none", "--optimizer", "adamw", "--json"]
    assert plan("2", "80") == 2 and "such as 80GiB" in capsys.readouterr().err
    assert plan("2", "30MiB") == 2
    memory, ranks = re.search(r"It takes (.*) a rank, or (\d+) ranks", capsys.readouterr().err).groups()
    assert plan(ranks, "30MiB") == 0 and json.loads(capsys.readouterr().out)["layouts"][0]["peak_bytes"] < 30 * 2**20
    assert plan("2", memory) == 0


def test_auto_takes_the_plans_first_choice(tmp_path, capsys):
    inputs, common = write_inputs(tmp_path), ["--memory", "64MiB", "--batch", "4", "--seq-len", "16"]
    assert main(["plan", str(inputs / "model"), "--ranks", "2", "--device", "cpu", *common, "--json"]) == 0
    first = json.loads(capsys.readouterr().out)["layouts"][0]
    assert main(command(inputs, tmp_path / "auto", "--nproc", "2", "--auto", *common)) == 0
    assert first["options"].items() <= tomllib.loads((tmp_path / "auto/options.toml").read_text()).items()
    assert main(command(inputs, tmp_path / "pasted", *first["flags"].split())) == 0
    assert column(tmp_path / "pasted", "loss") == column(tmp_path / "auto", "loss")
    assert main(command(inputs, tmp_path / "both", "--auto", "--zero", "3")) == 2


@pytest.mark.parametrize(("rope", "follows_length"), [("default", False), ("dynamic", True)])
def test_rows_run_one_at_a_time_only_if_rope_follows_their_length(rope, follows_length, tmp_path, capsys):
    parameters = {"rope_type": rope, "rope_theta": 1e4} | ({"factor": 2.0} if follows_length else {})
    tiny_config("qwen3_moe", rope_parameters=parameters).save_pretrained(tmp_path)
    assert main(["plan", str(tmp_path), "--ranks", "1", "--memory", "80GiB", "--batch", "8", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["layouts"][0]["options"]["micro_batch"] == (1 if follows_length else 8)
    assert bool(plan["runs_apart"]) is follows_length


def test_train_warns_when_a_layout_will_not_fit(tmp_path, caplog):
    with caplog.at_level(logging.WARNING):
        assert main(command(write_inputs(tmp_path), tmp_path / "run", "--memory", "0.1MiB")) == 0
    assert "will not fit" in caplog.text


@pytest.fixture(scope="module")
def qwen3_30b(tmp_path_factory):
    release_config("Qwen/Qwen3-30B-A3B-Instruct-2507").save_pretrained(folder := tmp_path_factory.mktemp("Qwen3"))
    return str(folder)


@pytest.mark.parametrize(
    ("asked", "chosen"),
    [
        ("--ranks 1 --memory 24GiB --lora-rank 8 --quantize nf4", "--quantize nf4"),
        ("--ranks 1 --memory 24GiB --lora-rank 8", "weights"),
        ("--ranks 1 --memory 80GiB --host-memory 400GiB", "--offload optimizer --optimizer lean-adamw"),
        ("--ranks 8 --memory 60GiB", "--optimizer lean-adamw"),
        ("--ranks 8 --memory 80GiB --seq-len 131072 --batch 8 --offload none", "--cp "),
    ],
)
@pytest.mark.sweep(8)
def test_a_large_model_fits_by_the_cheapest_savings(qwen3_30b, asked, chosen, capsys):
    assert main(["plan", qwen3_30b, *asked.split(), "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    print(flags := plan["layouts"][0]["flags"], plan["layouts"][0])
    assert plan["parameters"] > 30.5e9 and chosen in flags and ("quantize" in flags) == ("quantize" in asked)


def test_lora_is_suggested_before_a_large_offload(qwen3_30b, capsys):
    assert main(["plan", qwen3_30b, "--ranks", "1", "--memory", "80GiB", "--top", "1", "--tokens", "1B"]) == 0
    text = capsys.readouterr().out
    assert text.index("GPUs: --lora-rank 8 --") < text.index("--offload optimizer")
    # A checkpoint has 12 bytes for each of 30.5 billion parameters, and the export has 2.
    assert "341.2 GiB a checkpoint and 56.9 GiB for the export" in text and "1,000,000,000 tokens" in text


def test_the_least_recomputation_that_fits_is_chosen():
    options, chosen = Options(precision="bf16", micro_batch=4), []
    model = sennit.open_model(tiny_config("qwen3_moe", num_hidden_layers=12, num_experts_per_tok=4))
    task = Workload(1, 8, 2**40, 4, 1024, "cuda", replace(Speeds.usual("cuda", "bf16"), least_block_seconds=0))
    anatomy = Anatomy(model, task, options, torch.bfloat16)
    for _ in range(4):
        (best,) = best_layouts(anatomy, task, options, 1)
        chosen.append(layout_flags(best).replace("--micro-batch 4", "").strip())
        task = replace(task, memory=int((sum(best.memory) - 1) / USABLE))
    assert chosen == ["", "--recompute-keeps dense", "--recompute-keeps attention", "--recompute"]


def test_muon_a_global_balance_and_dpo_take_longer():
    def seconds(optimizer="adamw", reference_passes=0, **settings):
        task, options = replace(task_for(2), reference_passes=reference_passes), Options(micro_batch=2, **settings)
        return estimate(Anatomy(opened(), task, options, torch.float32), task, options, optimizer).seconds

    assert seconds() < seconds(balance="global") < seconds(reference_passes=1) and seconds() < seconds("muon")


@pytest.mark.parametrize(("text", "tokens"), [("50M", 5e7), (" 1.5 b", 15e8), ("300,000", 3e5), ("2e9", 2e9)])
def test_tokens_as_people_type_them(text, tokens):
    assert parse_tokens(text) == tokens


def test_the_flags_keep_overrides_and_too_little_host_memory_is_named(tmp_path, capsys):
    tiny_config("mixtral", hidden_size=256, intermediate_size=512, num_hidden_layers=8).save_pretrained(tmp_path)
    line = ["plan", str(tmp_path), "--ranks", "1", "--memory", "100MiB"]
    assert main([*line, "--override", 'rope_parameters={"rope_type": "default", "rope_theta": 5}']) == 0
    assert """--override 'rope_parameters={"rope_type": "default", "rope_theta": 5}'""" in capsys.readouterr().out
    assert main([*line, "--host-memory", "100MiB"]) == 2 and "lack of host memory" in capsys.readouterr().err
    assert main([*line, "--offload", "none"]) == 2 and "It takes" in capsys.readouterr().err


@pytest.mark.slow
def test_linear_attention_keeps_whole_rows_in_proportion_to_their_length():
    def kept(length):
        model, task = sennit.open_model(release_config("Qwen/Qwen3.5-35B-A3B")), task_for(1, seq_len=length)
        return Anatomy(model, task, Options(), torch.bfloat16).blocks[0].kept

    short, long = kept(2**10), kept(2**17)
    assert long.mixed > long.whole
    assert (long.mixed, long.widest) == pytest.approx((2**7 * short.mixed, 2**7 * short.widest), rel=0.05)
