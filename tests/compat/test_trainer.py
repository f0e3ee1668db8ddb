"""One script, with transformers' Trainer in one process and with Sennit's on ranks."""

import shutil
import signal
import time
import warnings
from pathlib import Path

import datasets
import peft
import pytest
import torch
import transformers

import reference
from families import ragged_batch, tiny_model
from harness import on_ranks
from image_cases import image_batch, multimodal_model
from runs import weights
from sennit import OptionError, StorageError
from sennit.cli import main
from sennit.compat.transformers import Trainer
from sennit.train.demo import write_untrained_model


def chats(rows, seed):
    batch = ragged_batch(rows, 12, seed)
    ids = [
        row[:length].tolist() for row, length in zip(batch["input_ids"], batch["attention_mask"].sum(1), strict=True)
    ]
    return datasets.Dataset.from_list([{"input_ids": row, "labels": row, "source": "unused"} for row in ids])


def accuracy(prediction):
    chosen, labels = prediction.predictions[:, :-1], prediction.label_ids[:, 1:]
    return {"accuracy": (chosen == labels)[labels != -100].mean()}


def script(
    kind, folder, ranks=1, resume=None, collator=None, streams=False, lora=False, callbacks=(), layout=None, **arguments
):
    """Random rows cannot be learned, so the held-out loss rises, and the run stops early."""
    write_untrained_model(own := folder / f"tokenizer-{torch.distributed.get_rank() if ranks > 1 else 0}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(own, pad_token="!")
    settings = {"use_cpu": True, "disable_tqdm": True, "num_train_epochs": 6, "per_device_train_batch_size": 2}
    settings |= {"gradient_accumulation_steps": 4 // ranks, "per_device_eval_batch_size": 2}
    settings |= {"learning_rate": 1e-2, "lr_scheduler_type": "cosine", "warmup_steps": 2, "weight_decay": 0.1}
    settings |= {"logging_steps": 1, "eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "adam_epsilon": 1e-5}
    settings |= {"load_best_model_at_end": True, "restore_callback_states_from_checkpoint": True}
    rows = chats(19, 1)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        args = transformers.TrainingArguments(str(folder), **settings | arguments)
    model = tiny_model("mixtral")
    trainer = kind(
        model=peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"])) if lora else model,
        args=args,
        data_collator=collator or transformers.DataCollatorForSeq2Seq(tokenizer),
        train_dataset=rows.to_iterable_dataset() if streams else rows,
        eval_dataset=chats(7, 2),
        processing_class=tokenizer,
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1),
        callbacks=[transformers.EarlyStoppingCallback(3), *callbacks],
        **layout or {},
    )
    output = trainer.train(resume_from_checkpoint=resume)
    trainer.save_model()
    trainer.save_metrics("train", output.metrics)
    return trainer.state.log_history, trainer.state.best_global_step


def on_two_ranks(folder, layout, resume=None):
    return script(Trainer, folder, 2, resume, layout=layout)


def assert_same_history(got, expected, tolerance=2e-4):
    assert got[1] == expected[1]
    for name in ("loss", "grad_norm", "learning_rate", "eval_loss", "eval_accuracy"):
        ours, theirs = (
            {line["step"]: line[name] for line in history if name in line} for history, _ in (got, expected)
        )
        assert theirs and ours == pytest.approx(theirs, rel=tolerance, abs=0), name


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    return script(transformers.Trainer, folder := tmp_path_factory.mktemp("stock")), folder


@pytest.mark.parametrize("layout", [{"ep": 2}, {"pp": 2}, {"tp": 2}], ids=str)
@pytest.mark.sweep(3)
def test_a_stock_script_gives_the_same_losses_and_resumes(stock, layout, tmp_path):
    unbroken = on_ranks(on_two_ranks, 2, tmp_path, layout)[1]
    assert_same_history(unbroken, stock[0])
    assert 4 < unbroken[0][-1]["step"] < 18, "It must stop early, and past the first epoch."
    best = weights(tmp_path)
    # From its checkpoint, since transformers does not load the experts of its best model back.
    expected = weights(stock[1] / f"checkpoint-{unbroken[1]}")
    reference.assert_equal_tensors(dict(sorted(best.items())), dict(sorted(expected.items())))
    assert (tmp_path / "tokenizer.json").exists() and (tmp_path / "train_results.json").exists()

    assert_same_history(on_ranks(on_two_ranks, 2, tmp_path, layout, tmp_path / "checkpoint-4")[0], unbroken, 0)
    reference.assert_equal_tensors(weights(tmp_path), best, tolerance=0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"streams": True, "max_steps": 4, "dataloader_drop_last": True, "save_total_limit": 1},
        {"train_sampling_strategy": "sequential", "optim": "sgd", "max_grad_norm": 0, "num_train_epochs": 1.5},
        {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_steps": 2, "gradient_checkpointing": True},
        {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}, "data_seed": 3},
        {"lora": True, "max_steps": 4},
        {"collator": transformers.DataCollatorWithFlattening(), "per_device_eval_batch_size": 7, "max_steps": 4},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
def test_other_arguments_are_honoured(arguments, tmp_path):
    assert_same_history(
        *(script(kind, tmp_path / kind.__module__, **arguments) for kind in (Trainer, transformers.Trainer))
    )


def test_a_stream_resumes_in_its_second_epoch_and_a_checkpoint_exports(tmp_path):
    arguments = {"streams": True, "max_steps": 6, "load_best_model_at_end": False, "metric_for_best_model": "loss"}
    unbroken = script(Trainer, tmp_path, **arguments)
    assert_same_history(script(Trainer, tmp_path, resume=tmp_path / "checkpoint-4", **arguments), unbroken, 0)
    assert main(["export", str(tmp_path / "checkpoint-6"), str(tmp_path / "out")]) == 0
    reference.assert_equal_tensors(*(dict(sorted(weights(it).items())) for it in (tmp_path / "out", tmp_path)), 0)


class StopsOnOneRank(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.is_world_process_zero and state.global_step == 3


def stopped_then_resumed(folder):
    first = script(Trainer, folder, 2, callbacks=[StopsOnOneRank], bf16=True, save_total_limit=2, layout={"ep": 2})
    return first, script(Trainer, folder, 2, True, bf16=True, save_total_limit=2, layout={"ep": 2})


def test_one_ranks_request_holds_for_all_and_the_newest_checkpoint_resumes(stock, tmp_path):
    (first, _), (resumed, _) = on_ranks(stopped_then_resumed, 2, tmp_path)[1]
    assert first[-1]["step"] == 3 and [line["step"] for line in resumed if "loss" in line][:4] == [1, 2, 3, 4]
    assert resumed[0]["loss"] == pytest.approx(stock[0][0][0]["loss"], rel=0.01)
    assert len(list(tmp_path.glob("checkpoint-*"))) == 2


class SignalsOneRank(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 2 and not state.is_world_process_zero:
            signal.raise_signal(signal.SIGTERM)
            time.sleep(3.5)  # transformers heeds the signal after three seconds.


def signalled(folder):
    return script(Trainer, folder, 2, callbacks=[SignalsOneRank], enable_jit_checkpoint=True, layout={"ep": 2})


def test_sigterm_on_one_rank_saves_a_checkpoint_that_resumes(stock, tmp_path):
    assert on_ranks(signalled, 2, tmp_path)[0][0][-1]["step"] == 3
    assert_same_history(on_ranks(on_two_ranks, 2, tmp_path, {"tp": 2}, tmp_path / "checkpoint-3")[0], stock[0])


@pytest.mark.parametrize(
    ("arguments", "named", "tolerance"),
    [
        ({"optim": "paged_adamw_32bit"}, "torch.optim.AdamW", 2e-4),
        ({"optim": "paged_adamw_8bit"}, "LeanAdamW", 2e-2),
        ({"use_liger_kernel": True}, "own fused kernels", 2e-4),
    ],
    ids=str,
)
def test_what_runs_as_our_equal_says_so(stock, arguments, named, tolerance, tmp_path, caplog):
    assert_same_history(script(Trainer, tmp_path, **arguments), stock[0], tolerance)
    assert named in caplog.text


def with_images(kind, folder, ranks, layout):
    """In each step, rows of text alone come before and after one with images."""
    rows = [image_batch("qwen3_vl_moe", [[(1, 2), (2, 2)] if seed % 4 == 2 else []], seed) for seed in range(8)]
    settings = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 4 // ranks, "num_train_epochs": 1}
    settings |= {"train_sampling_strategy": "sequential", "optim": "sgd", "learning_rate": 0.1, "logging_steps": 1}
    args = transformers.TrainingArguments(folder, use_cpu=True, save_strategy="no", **settings)
    model = multimodal_model("qwen3_vl_moe")
    trainer = kind(model, args, lambda batches: batches[0], rows, **layout)
    trainer.train()
    return [line[name] for line in trainer.state.log_history[:2] for name in ("loss", "grad_norm")]


def test_text_rows_and_image_rows_in_one_step(tmp_path):
    expected = with_images(transformers.Trainer, tmp_path, 1, {})
    assert on_ranks(with_images, 2, Trainer, tmp_path, 2, {"ep": 2})[0] == pytest.approx(expected, rel=2e-4)


def test_the_best_model_is_loaded_after_the_folder_has_moved(stock, tmp_path):
    _, best = script(Trainer, tmp_path / "first")
    expected = weights(tmp_path / "first")
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    assert script(Trainer, moved, resume=moved / f"checkpoint-{best + 2}")[1] == best
    reference.assert_equal_tensors(weights(moved), expected, tolerance=0)


def test_a_checkpoint_of_87f6b22_resumes(stock, tmp_path):
    """That release's Trainer wrote it, in `script`, on two ranks with ep=2."""
    shutil.copytree(Path(__file__).parents[1] / "fixtures/trainer-87f6b22", tmp_path, dirs_exist_ok=True)
    resumed, expected = (
        ([line for line in history if line["step"] > 2], best)
        for history, best in (script(Trainer, tmp_path, resume=True), stock[0])
    )
    assert_same_history(resumed, expected)


def test_an_override_that_would_never_run_and_a_foreign_checkpoint_are_refused(stock, tmp_path):
    with pytest.raises(OptionError, match="Mine overrides compute_loss"):
        type("Mine", (Trainer,), {"compute_loss": lambda *_: 0})
    with pytest.raises(StorageError, match="from_pretrained"):
        script(Trainer, tmp_path, resume=stock[1] / "checkpoint-2")
    with pytest.raises(StorageError, match="no checkpoint to resume"):
        script(Trainer, tmp_path, resume=True)
