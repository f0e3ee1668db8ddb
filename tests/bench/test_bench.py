"""`sennit bench`. Nothing here depends on how fast the machine is."""

import json
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch

from families import tiny_config
from runs import torchrun_line
from sennit.bench import ours, run, stock
from sennit.bench.fitting import check_fit
from sennit.bench.settings import BenchSettings
from sennit.cli import main
from sennit.core.world import Group, World
from sennit.errors import LayoutError, RankError
from sennit.model.building.from_config import build_model
from sennit.options import Options
from sennit.train.settings import TrainOptions
from stand_in import StandIn

SHORT = ["--batch", "3", "--seq-len", "8", "--steps", "1"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bench")
    tiny_config("gpt_oss", num_hidden_layers=4, dtype="bfloat16").save_pretrained(folder)
    (folder / "model.safetensors").write_text("Only the config may be read.")
    return str(folder)


def short(model, **changes):
    return BenchSettings(model, **{"batch": 3, "seq_len": 8, "steps": 1, "layers": 2} | changes)


@pytest.fixture(scope="module")
def alone(model):
    return ours.measure_sennit(short(model), TrainOptions())


def test_two_ranks_are_measured_beside_ddp_on_the_flops_of_one_process(model, alone, capsys):
    flags = "--nproc", "2", "--ep", "2", "--layers", "2", "--recompute", "--micro-batch", "1", "--json"
    assert main(["bench", model, *SHORT, *flags]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["layers"], found["layout"]["ep"], found["flops_per_step"]) == (2, 2, alone.flops_per_step)
    assert "under DDP on the same 2 ranks, with a micro-batch of 1" in found["stock_note"]
    for each in (found["sennit"], found["stock"]):
        assert each["tokens_per_second"] * each["step_seconds"] == pytest.approx(3 * 8)
        assert each["tflops_per_rank"] * each["step_seconds"] * 2e12 == pytest.approx(alone.flops_per_step)
        assert each["peak_memory_bytes"] > 2**26
    assert 0 < found["sennit"]["wait_seconds"] < found["sennit"]["step_seconds"]
    assert found["stock"]["wait_seconds"] is None and alone.sennit.wait_seconds == 0


def test_the_table_has_both_rows_and_their_ratios(alone):
    half = replace(alone.sennit, tokens_per_second=alone.sennit.tokens_per_second / 2, wait_seconds=None)
    *_, header, sennit, transformers, _, verdict, note = str(replace(alone, stock=half)).splitlines()
    assert len(header) == len(sennit) == len(transformers) and sennit.endswith("(0%)") and transformers.endswith("-")
    assert verdict == "Sennit has 2.00 times the speed, in 1.00 times the memory." and "in one process" in note


def test_with_lora_both_train_the_adapter_alone_over_weights_of_the_files_type(model, alone):
    settings, options = short(model, lora_rank=2), TrainOptions(precision="bf16")
    engines, parallelize = [], ours.parallelize
    with mock.patch.object(ours, "parallelize", lambda *a, **k: engines.append(parallelize(*a, **k)) or engines[0]):
        result = ours.measure_sennit(settings, options)
    assert {w.master.dtype for w in engines[0].rank_state.weights if "down_proj" in w.name and not w.trainable} == {
        torch.bfloat16
    }
    with mock.patch.object(stock, "adamw", wraps=stock.adamw) as adamw:
        stock.measure_stock(settings, options, result)
    assert all(("lora" in name) == each.requires_grad for name, each in adamw.call_args[0][0].named_parameters())
    assert result.flops_per_step < alone.flops_per_step and "state are bf16" in result.stock_note


def test_on_a_gpu_the_peak_is_the_allocators(model):
    with StandIn() as gpu:
        result = ours.measure_sennit(short(model), TrainOptions())
    assert (result.device, result.precision, result.sennit.peak_memory_bytes) == ("cuda", "bf16", gpu.peak_bytes)


def test_what_will_not_fit_is_not_run():
    config = tiny_config("qwen3_moe", vocab_size=2**14, num_experts=512, moe_intermediate_size=2**10)
    skeleton, world = build_model(config, False, {}), World(control=Group(8))

    def fit(memory, batch=512):
        settings = BenchSettings("any", batch=batch, seq_len=64, memory=memory)
        return check_fit(skeleton, torch.float32, settings, Options(ep=8), world)

    assert fit("8GiB")[0] == 64 and 1 <= fit("2.5GiB")[0] < 64
    assert fit("1.5GiB")[0] is None and "does not fit" in fit("1.5GiB")[1]
    assert fit("8GiB", batch=7) == (
        None,
        "Stock transformers did not run: DDP needs a row for each rank. Use --batch 8.",
    )
    with pytest.raises(LayoutError, match=r"will not fit.*has 100.0 MiB. Use --layers"):
        fit("100MiB")


@pytest.mark.parametrize(
    ("rows", "calls", "note"), [(None, 1, "No room."), (1, 2, "Stock transformers failed: Out of memory.")]
)
def test_sennits_figures_stand_when_stock_transformers_does_not_fit_or_fails(model, alone, rows, calls, note):
    outcomes = [[replace(alone, stock_micro_batch=rows, stock_note="No room.")], RankError("Rank 0:\nOut of memory.\n")]
    with mock.patch.object(run, "run_ranks", side_effect=outcomes) as run_ranks:
        result = run.run_benchmark(short(model), TrainOptions())
    assert (result.sennit, result.stock, run_ranks.call_count) == (alone.sennit, None, calls)
    assert str(result).endswith(f"\n\n{note}")


def test_a_mistake_that_needs_the_config_is_named(model, capsys):
    assert main(["bench", model, *SHORT, "--layers", "5"]) == 2
    assert capsys.readouterr().err == "sennit: layers=5 is more than the model has. Use 4 or fewer.\n"


def test_help_and_simple_mistakes_do_not_wait_for_torch():
    mistakes = ["--help", "--steps 0", "--nproc 2 --ep 3", "--override x", "--memory lots"]
    script = (
        "import sys; from sennit.cli import main;"
        f"print([main(['bench', 'model', *flags.split()]) for flags in {mistakes}]); sys.exit('torch' in sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0 and "--layers" in result.stdout and result.stdout.endswith("[0, 2, 2, 2, 2]\n")
    assert all(word in result.stderr for word in ("steps=0", "ep=3", "override='x'", "memory='lots'"))


@pytest.mark.slow
def test_under_torchrun_one_rank_prints(model):
    line = [*torchrun_line(2), "bench", model, *SHORT, "--pp", "2", "--json"]
    result = subprocess.run(line, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout)
    assert found["ranks"] == found["layout"]["pp"] == 2 and found["stock"]["tokens_per_second"] > 0
