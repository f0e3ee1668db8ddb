"""Each field of `TrainingArguments`, `SFTConfig` and `DPOConfig` is honoured, harmless or refused."""

import copy
import dataclasses
import re
from pathlib import Path

import pytest
import transformers
import trl

from families import tiny_model
from sennit import OptionError
from sennit.compat.transformers import Trainer
from sennit.compat.transformers.arguments import HARMLESS, HONOURED, refuse_unsupported
from sennit.compat.trl import DPOTrainer, SFTTrainer

TRAINERS = {transformers.TrainingArguments: Trainer, trl.SFTConfig: SFTTrainer, trl.DPOConfig: DPOTrainer}
MANUAL = Path(__file__).parents[2] / "docs/trainer.md"


def another(value):
    return not value if isinstance(value, bool) else "another"


@pytest.mark.parametrize("config", TRAINERS)
def test_each_field_is_listed_or_refused_by_name(config, tmp_path):
    known = TRAINERS[config].known_fields
    usual = config(tmp_path, use_cpu=True)
    refuse_unsupported(usual, known)
    refused = []
    for field in dataclasses.fields(config):
        if field.name in {*HONOURED, *HARMLESS, *known}:
            continue
        changed = copy.copy(usual)
        setattr(changed, field.name, another(getattr(usual, field.name)))
        with pytest.raises(OptionError, match=f"cannot honour {field.name}="):
            refuse_unsupported(changed, known)
        refused.append(field.name)
    assert "neftune_noise_alpha" in refused
    assert set(refused) <= set(re.findall(r"`(\w+)`", MANUAL.read_text()))


def test_no_field_is_listed_twice():
    assert not HONOURED & HARMLESS
    assert not (HONOURED | HARMLESS) & {*SFTTrainer.known_fields, *DPOTrainer.known_fields}


def test_a_field_of_a_later_version_is_refused_and_one_of_the_scripts_own_is_not(tmp_path):
    def with_a_new_field(module):
        added = [("drop_outliers", bool, dataclasses.field(default=False))]
        kind = dataclasses.make_dataclass("More", added, bases=(transformers.TrainingArguments,))
        kind.__module__ = module
        return kind(tmp_path, use_cpu=True, drop_outliers=True)

    with pytest.raises(OptionError, match="drop_outliers=True"):
        Trainer(tiny_model("llama"), with_a_new_field("transformers.training_args"))
    assert Trainer(tiny_model("llama"), with_a_new_field("__main__")).args.drop_outliers


def test_the_plain_trainer_refuses_trls_fields(tmp_path):
    with pytest.raises(OptionError, match=r"assistant_only_loss=True.*sennit\.compat\.trl"):
        Trainer(tiny_model("llama"), trl.SFTConfig(tmp_path, use_cpu=True, assistant_only_loss=True))


@pytest.mark.parametrize(
    "arguments",
    [
        {"neftune_noise_alpha": 5},
        {"optim": "adafactor"},
        {"average_tokens_across_devices": False},
        {"accelerator_config": {"split_batches": True}},
    ],
    ids=str,
)
def test_the_trainer_refuses_before_it_touches_the_model(arguments, tmp_path):
    with pytest.raises(OptionError, match=next(iter(arguments))):
        Trainer(tiny_model("llama"), transformers.TrainingArguments(tmp_path, use_cpu=True, **arguments))
