"""TRL's trainers. `test_drawn_scripts.py` compares their many settings."""

import contextlib
import warnings
from unittest import mock

import peft
import pytest
import torch
import transformers
import trl

from harness import on_ranks
from sennit import OptionError
from sennit.compat import trl as our_trl
from trainer_scripts import Script, data, write_model

SFT = Script("sft", "qwen3_moe", "chat", {}, {})
DPO = Script("dpo", "qwen3_moe", "chat", {}, {})


def quick_start(script, folder, layout=None):
    """As in TRL's documentation: a name and a data set, and no config. So it trains in bf16, for three epochs."""
    kind = getattr(our_trl if layout else trl, f"{script.kind.upper()}Trainer")
    reads_whole = mock.patch.object(transformers.PreTrainedModel, "from_pretrained", side_effect=AssertionError)
    # transformers refuses TRL's default of bf16 where there is no GPU, unless the config has `use_cpu`.
    has_bf16 = mock.patch("transformers.training_args.is_torch_bf16_gpu_available", return_value=True)
    with contextlib.chdir(folder), has_bf16, reads_whole if layout else contextlib.nullcontext():
        trainer = kind(model=str(folder / "model"), train_dataset=data(script, range(8)), **layout or {})
        trainer.train()
    return trainer.state.global_step, trainer.state.log_history[-1]["train_loss"]


@pytest.mark.parametrize("script", [SFT, DPO], ids=["sft", "dpo"])
def test_a_quick_start_gives_trls_loss_and_no_rank_reads_the_whole_model(script, tmp_path):
    write_model(script, tmp_path / "model")
    with warnings.catch_warnings(action="ignore"):
        steps, loss = quick_start(script, tmp_path)
    for ours in on_ranks(quick_start, 2, script, tmp_path, {"ep": 2}):
        assert ours == (steps, pytest.approx(loss, rel=5e-3))


def with_another_reference(folder, reference, layout=None):
    def model():
        return transformers.AutoModelForCausalLM.from_pretrained(folder / "model")

    torch.manual_seed(0)
    trained, keywords = model(), {}
    if reference == "ref_model":
        keywords["ref_model"] = model()
        keywords["ref_model"].lm_head.weight.data.mul_(0.9)
    elif reference == "trained adapter":
        trained = peft.get_peft_model(trained, peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    else:
        keywords["peft_config"] = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    settings = {"use_cpu": True, "bf16": False, "max_steps": 3, "logging_steps": 1, "learning_rate": 1e-2}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 1 if layout else 2}
    config = trl.DPOConfig(folder / "run", save_strategy="no", adam_epsilon=1e-4, **settings)
    kind = our_trl.DPOTrainer if layout else trl.DPOTrainer
    trainer = kind(trained, args=config, train_dataset=data(DPO, range(12)), **keywords, **layout or {})
    trainer.train()
    return [line[name] for line in trainer.state.log_history[:3] for name in ("loss", "grad_norm")]


@pytest.mark.parametrize("reference", ["ref_model", "trained adapter", "trained head"])
def test_dpo_takes_the_reference_that_trl_takes(reference, tmp_path):
    write_model(DPO, tmp_path / "model")
    with warnings.catch_warnings(action="ignore"):
        expected = with_another_reference(tmp_path, reference)
    ours = on_ranks(with_another_reference, 2, tmp_path, reference, {"ep": 2})[0]
    assert ours == pytest.approx(expected, rel=2e-4)


def test_a_quantization_config_is_refused_with_the_way_out(tmp_path):
    write_model(SFT, tmp_path)
    config = trl.SFTConfig(tmp_path, use_cpu=True, model_init_kwargs={"quantization_config": {"load_in_4bit": True}})
    with pytest.raises(OptionError, match="quantize='nf4'"):
        our_trl.SFTTrainer(str(tmp_path), config, train_dataset=data(SFT, range(2)))
