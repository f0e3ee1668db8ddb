"""`sennit verify` passes a right layout, and names what is wrong in a broken one."""

import json
from functools import partial
from unittest import mock

import pytest
import torch
from torch import nn

import sennit
from families import BALANCED, ragged_batch, tiny_config, tiny_model
from harness import on_ranks
from own_models import OwnModel
from sennit.cli import main
from sennit.moe import dispatch
from sennit.options import Options
from sennit.verification.compare import Trial, run_trial
from sennit.zero.storage import Storage
from sennit.zero.stores import LocalStore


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
    return mock.patch.object(LocalStore, "gradient", lambda store: gradient(store) * (2 if store.sink else 1))


def lose_the_routers_gradient():
    out = dispatch.Trip.out
    return mock.patch.object(dispatch.Trip, "out", lambda trip, hidden, shares: out(trip, hidden, shares.detach()))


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
