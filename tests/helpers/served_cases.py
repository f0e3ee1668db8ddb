"""Tiny trained exports, and `sennit verify --served` on them, for the tests with real servers and with imitations."""

import json

import torch

import sennit
from data_cases import byte_tokenizer
from families import tiny_model
from sennit.cli import main
from sennit.model.lora import add_lora
from sennit.model.lora.targets import choose_targets

OTHER_TEMPLATE = "{% for m in messages %}### {{ m.role }}: {{ m.content }}\n{% endfor %}### assistant:"
END, OTHER_END = 256, 257
# On a CPU, vLLM needs the heads' and the experts' widths to be multiples of 32.
SIZES = {"hidden_size": 128, "head_dim": 32, "max_position_embeddings": 256, "initializer_range": 0.05}
SIZES |= {"intermediate_size": 32, "moe_intermediate_size": 32}


def tokenizer():
    return byte_tokenizer(extra_special_tokens=["<done>"])


def write_base(family, folder, **overrides):
    ids = {"vocab_size": len(tokenizer()), "eos_token_id": END, "bos_token_id": None, "pad_token_id": None}
    tiny_model(family, **SIZES | ids | overrides).save_pretrained(folder / "base")
    tokenizer().save_pretrained(folder / "base")


def write_exports(folder, targets=(), prefix="", rate=3e-3):
    """Trains an adapter on the base. Writes `adapter` and `merged`, and returns the engine."""
    torch.manual_seed(0)
    base = sennit.open_model(folder / "base")
    model = add_lora(base, 4, targets=choose_targets(base, targets))
    engine = sennit.parallelize(model, torch.optim.AdamW(model.parameters(), lr=rate))
    ids = torch.randint(END, (4, 32))
    for _ in range(3):
        engine.step({"input_ids": ids, "labels": ids})
    engine.export(folder / f"{prefix}adapter")
    engine.export(folder / f"{prefix}merged", merge=True)
    return engine


def add_stop_token(export):
    (export / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, OTHER_END]}))


def change_template(export):
    changed = tokenizer()
    changed.chat_template = OTHER_TEMPLATE
    changed.save_pretrained(export)


def verify(capsys, export, url, *flags):
    """The verdict, with the findings' causes under `causes`."""
    capsys.readouterr()
    status = main(["verify", str(export), "--served", url, "--json", *map(str, flags)])
    out, err = capsys.readouterr()
    assert out, err
    verdict = json.loads(out)
    assert status == bool(verdict["findings"])
    return verdict | {"causes": [finding["cause"] for finding in verdict["findings"]]}
