"""What must hold of each release in `shipped`. The tests and the table of models both ask here."""

import copy
import json

import torch

import reference
import sennit
from families import ragged_batch
from harness import on_ranks
from parity import record
from runs import column, contents, weights
from sennit.cli import main
from sennit.model.lora import add_lora
from shipped import RELEASES

BATCHES = [ragged_batch(3, 9, seed=1), ragged_batch(1, 6, seed=2)]


def _adapted(model, lora):
    if not lora:
        return model
    model, generator = add_lora(model, 2), torch.Generator().manual_seed(0)
    factors = sorted((name, each.shape) for name, each in model.named_parameters() if "lora_" in name)
    model.load_state_dict({name: torch.randn(shape, generator=generator) / 9 for name, shape in factors}, strict=False)
    return model


def _train(folder, lora):
    model = _adapted(sennit.open_model(folder), lora)
    return record(sennit.parallelize(model, reference.sgd(model), ep=2, balance="none"), BATCHES)


def check_gradients(folder, stock, lora):
    model = _adapted(copy.deepcopy(stock), lora)
    expected = reference.train(model, reference.sgd(model), BATCHES, balanced=False)
    reference.assert_equal_steps(on_ranks(_train, 2, folder, lora)[0], expected)


def check_command(folder, scratch, lora):
    (scratch / "a.jsonl").write_text(json.dumps({"prompt": "Knot?", "completion": "Reef."}))
    line = ["train", str(folder), str(scratch / "a.jsonl"), f"--out={scratch}/{lora}", f"--cache-dir={scratch}/cache"]
    line += ["--nproc=2", "--ep=2", "--steps=3", "--batch=2", "--seq-len=32", "--lr=3e-3", "--warmup=0"]
    assert main([*line, "--export-dtype=source", *["--lora-rank=2"] * lora]) == 0
    first, *_, last = column(scratch / str(lora), "loss")
    assert last < first


def _export(folder, scratch):
    model = sennit.open_model(folder)
    engine = sennit.parallelize(model, reference.sgd(model), ep=2)
    engine.export(scratch / "export", "source")
    engine.save(scratch / "checkpoints")


def check_export(release, folder, stock, scratch):
    """With no weight changed, from the engine and from its checkpoint."""
    on_ranks(_export, 2, folder, scratch)
    assert main(["export", str(scratch / "checkpoints"), str(scratch / "again"), "--dtype", "source"]) == 0
    shipped = {path.relative_to(folder): content for path, content in contents(folder).items()}
    side_files = {
        path for path in shipped if not str(path).startswith(("model", "original", "consol", "config", "gener"))
    }
    for out in (scratch / "export", scratch / "again"):
        found = {path.relative_to(out): content for path, content in contents(out).items()}
        assert {path for path in found if not str(path).startswith(("model", "config", "gener"))} == side_files
        assert all(found[path] == shipped[path] for path in side_files)
        config = json.loads((out / "config.json").read_text())
        assert "quantization_config" not in str(config)
        assert {
            level["dtype"] for level in (config, *config.values()) if "dtype" in str(level) and type(level) is dict
        } == {"bfloat16"}
        if RELEASES[release][1] == "bf16":
            torch.testing.assert_close(weights(out), weights(folder), rtol=0, atol=0)
            continue
        assert not any(key.endswith(("_scale_inv", "_scales", "_blocks", "_packed", "_scale")) for key in weights(out))
        reloaded = type(stock).from_pretrained(out, dtype=torch.float32)
        for (name, ours), theirs in zip(reloaded.named_parameters(), stock.parameters(), strict=True):
            assert torch.equal(ours, theirs.bfloat16().float()), name
