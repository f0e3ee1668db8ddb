"""`sennit verify` passes a right layout, and names what is wrong in a broken one."""

import ast
import json
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import sennit
from families import BALANCED, ragged_batch, tiny_config, tiny_model
from harness import on_ranks
from own_models import OwnModel
from sennit.cli import main
from sennit.options import Options
from sennit.parallel.expert.dispatchers.exchange import Exchange
from sennit.parallel.zero.apply import Storage
from sennit.parallel.zero.stores import LocalStore
from sennit.routing.terms import ZLoss
from sennit.verification import alone, check
from sennit.verification.compare import Trial, run_trial
from sennit.verification.verdict import Row


def test_the_command_reads_only_the_config(tmp_path, capsys):
    tiny_config("qwen2_moe", hidden_size=4096, num_hidden_layers=40, **BALANCED).save_pretrained(tmp_path)
    assert main(["verify", str(tmp_path), "--nproc", "4", "--ep", "2", "--tp", "2", "--pp", "2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["outcome"] == "equal" and "shrunk to 2 layers" in result["subject"]
    assert [row["quantity"] for row in result["rows"]] == ["loss", "balance term", "norm", "gradients", "weights"]
    assert 0 < max(row["error"] for row in result["rows"]) < 2e-4


def test_the_command_with_real_weights(tmp_path, capsys):
    tiny_model("deepseek_v3", attention_dropout=0.3).save_pretrained(tmp_path)
    assert main(["verify", str(tmp_path), "--nproc", "2", "--ep", "2", "--full", "--balance", "bias"]) == 0
    printed = capsys.readouterr().out
    assert "real weights" in printed and "Equal" in printed and "evaluation mode" not in printed


def test_a_layout_that_does_not_fit_is_refused_as_training_would(tmp_path, capsys):
    tiny_config("llama", num_attention_heads=6, num_key_value_heads=3, hidden_size=96).save_pretrained(tmp_path)
    assert main(["verify", str(tmp_path), "--nproc", "2", "--tp", "2"]) == 2
    assert "tp=2 does not fit" in capsys.readouterr().err


def test_an_own_model_with_noise_and_a_capacity():
    model = OwnModel(jitter=0.1, capacity_factor=0.8, drop="random")
    verdict = sennit.verify(model, ragged_batch(3, 7), nproc=2, ep=2, balance="layer", z_weight=0.1)
    assert verdict and not verdict.notes
    assert model.blocks[0].moe.router.options.jitter == 0.1


def double_expert_gradients():
    gradient = LocalStore.gradient
    return mock.patch.object(LocalStore, "gradient", lambda store: gradient(store) * (2 if store.main_grad else 1))


def lose_the_routers_gradient():
    out = Exchange.dispatch
    return mock.patch.object(
        Exchange, "dispatch", lambda trip, hidden, shares, **more: out(trip, hidden, shares.detach(), **more)
    )


def lose_the_other_ranks_experts():
    back = Exchange.combine
    return mock.patch.object(Exchange, "combine", lambda trip, rows: back(trip, rows * (trip.group.index == 0)))


def untie():
    return mock.patch.object(Storage, "finish_sums")


def broken_trial(fault, options):
    make = partial(tiny_model, "mixtral", tie_word_embeddings=True)
    with fault():
        return run_trial(Trial("", make, make, [ragged_batch(3, 7)], Options(**options), {}))


@pytest.mark.parametrize(
    ("fault", "options", "tensor"),
    [
        (double_expert_gradients, {"ep": 2}, "mlp.experts."),
        (lose_the_routers_gradient, {"ep": 2}, "mlp.gate.weight"),
        (untie, {"pp": 2}, "model.embed_tokens.weight"),
    ],
)
def test_a_fault_fails_and_its_tensor_is_named(fault, options, tensor):
    verdict = on_ranks(broken_trial, 2, fault, options)[0]
    assert not verdict and verdict.outcome == "different"
    (line,) = (line for line in str(verdict).splitlines() if line.startswith("gradients"))
    assert "FAIL" in line and tensor in line


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("fault", [double_expert_gradients, lose_the_other_ranks_experts])
@pytest.mark.sweep(2)
def test_a_fault_fails_in_16_bits_too(precision, fault):
    verdict = on_ranks(broken_trial, 2, fault, {"ep": 2, "precision": precision, "micro_batch": 1})[0]
    (row,) = (row for row in verdict.rows if row.quantity == f"{precision} gradients")
    assert verdict.outcome == "different" and row.error > 0.9 and row.tolerance < 0.1


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.sweep(2)
def test_the_command_also_checks_the_runs_precision(tmp_path, capsys, precision):
    tiny_config("mixtral", **BALANCED).save_pretrained(tmp_path)
    assert main(["verify", str(tmp_path), "--nproc", "2", "--ep", "2", "--precision", precision, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["checks"] == [
        f"{kind} on the CPU: 2 ranks over gloo, ep=2, tp=1, pp=1" for kind in ("fp32", precision)
    ]
    rows = {row["quantity"]: row for row in result["rows"]}
    assert rows["gradients"]["error"] < 2e-4 < rows[f"{precision} gradients"]["error"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"pp": 2, "balance": "bias"}, {"ep": 2, "zero": 3, "recompute": True, "balance": "layer", "z_weight": 0.1}],
)
def test_own_and_stock_routers_in_bf16(options):
    for model in (OwnModel(capacity_factor=0.8), tiny_model("glm4_moe")):
        verdict = sennit.verify(model, ragged_batch(5, 7), nproc=2, precision="bf16", **options)
        assert verdict, str(verdict)


@pytest.mark.slow
def test_a_loaded_stock_model_keeps_its_balance_term():
    verdict = sennit.verify(tiny_model("olmoe", **BALANCED), ragged_batch(3, 7), nproc=2)
    assert verdict and "balance term" in str(verdict)


def test_with_too_few_gpus_the_layout_runs_on_the_cpu_and_a_smaller_one_on_them():
    calls = []

    def run_ranks(_function, ranks, trial, on_cpu, **_):
        calls.append((ranks, on_cpu, *(getattr(trial.options, name) for name in ("precision", "kernels", "ep", "pp"))))
        return [sennit.Verdict("", (Row("loss", 0.0, "", ""),))]

    with (
        mock.patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 2),
        mock.patch.object(check, "run_ranks", run_ranks),
    ):
        verdict = sennit.verify(OwnModel(), ragged_batch(3, 7), nproc=8, ep=4, pp=2, precision="bf16", kernels="triton")
    assert calls == [
        (8, True, "fp32", "torch", 4, 2),
        (8, True, "bf16", "torch", 4, 2),
        (2, False, "fp32", "torch", 2, 1),
        (2, False, "bf16", "triton", 2, 1),
    ]
    assert verdict and "this machine has 2" in str(verdict) and verdict.rows[-1].quantity == "GPU loss"


def test_the_reference_imports_nothing_from_sennit():
    nodes = list(ast.walk(ast.parse(Path(alone.__file__).read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += ["." * node.level + (node.module or "") for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"torch", "transformers"}


def doubled_z_loss():
    of_layer = ZLoss.of_layer
    return mock.patch.object(ZLoss, "of_layer", lambda *arguments: 2 * of_layer(*arguments))


def counts_the_first_label():
    return mock.patch("sennit.model.traits.predicts_next_token", return_value=False)


@pytest.mark.parametrize("fault", [doubled_z_loss, counts_the_first_label])
def test_a_fault_in_the_engines_objective_is_not_shared(fault):
    assert broken_trial(fault, {"z_weight": 0.1, "micro_batch": 1}).outcome == "different"
    assert broken_trial(nullcontext, {"z_weight": 0.1, "micro_batch": 1})


def summed_loss(output, batch):
    return (output.logits.logsumexp(-1) * batch["attention_mask"]).sum()


def real_tokens(batch):
    return batch["attention_mask"].sum()


@pytest.mark.parametrize("hooks", [{"loss_fn": summed_loss}, {"loss_fn": summed_loss, "count_fn": real_tokens}])
def test_the_reference_takes_a_loss_and_a_count(hooks):
    make = partial(tiny_model, "qwen3_moe")
    verdict = run_trial(Trial("", make, make, [ragged_batch(3, 7)], Options(balance="layer", micro_batch=2), hooks))
    assert verdict, str(verdict)


def test_a_failure_exits_with_one(tmp_path):
    verdict = on_ranks(broken_trial, 2, untie, {"pp": 2})[0]
    with mock.patch("sennit.verification.verify", return_value=verdict):
        assert main(["verify", str(tmp_path), "--nproc", "2"]) == 1


class Chaotic(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(8))

    def forward(self, rows):
        for layer in self.layers:
            rows = (layer(rows) * 40).sin()
        return rows.square().mean()


def test_an_ill_conditioned_model_is_not_blamed_on_the_layout():
    verdict = sennit.verify(Chaotic(), {"rows": torch.randn(6, 64, generator=torch.manual_seed(0))}, nproc=2)
    assert verdict.outcome == "ill-conditioned" and not verdict
    assert "differs from itself" in str(verdict)


@pytest.mark.parametrize(
    ("batch", "keywords", "message"),
    [
        (None, {}, "needs a batch"),
        (ragged_batch(2, 5), {"loss_fn": lambda output, batch: output}, "top of a module"),
        (ragged_batch(2, 5) | {"input_ids": torch.full((2, 5), 999)}, {}, "unmodified model fails"),
    ],
)
def test_mistakes(batch, keywords, message):
    with pytest.raises(sennit.SennitError, match=message):
        sennit.verify(OwnModel(), batch, nproc=2, **keywords)
