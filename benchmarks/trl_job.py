"""TRL's side of `real_job.py`, which starts it with a folder that holds `job.json`."""

import json
import os
import sys
from pathlib import Path
from typing import Any

import datasets
import torch
import transformers
import trl

from sennit.model.lora import add_lora


class CountingTrainer(trl.SFTTrainer):
    """Writes a line after each step, as `sennit train` does, with the label tokens that the step really saw."""

    metrics: Path
    labels = 0

    def training_step(self, model: Any, inputs: dict[str, Any], *args: Any, **kwargs: Any) -> torch.Tensor:
        self.labels += int(self.accelerator.reduce((inputs["labels"][:, 1:] != -100).sum()))
        return super().training_step(model, inputs, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self.is_world_process_zero():
            with self.metrics.open("a") as file:
                print(json.dumps({"loss": logs["loss"], "tokens": self.labels}), file=file)
        self.labels = 0
        super().log(logs, *args, **kwargs)


def main(folder: Path) -> None:
    job, ranks = json.loads((folder / "job.json").read_text()), int(os.environ.get("WORLD_SIZE", 1))
    dtype = torch.bfloat16 if job["precision"] == "bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=dtype, experts_implementation=job["experts"]
    )
    config = trl.SFTConfig(
        output_dir=str(folder / "run"),
        use_cpu=True,
        bf16=job["precision"] == "bf16",
        max_steps=job["steps"],
        per_device_train_batch_size=len(job["chats"]) // ranks,
        # With one step's chats as the whole data, TRL's packing would make the same single row.
        padding_free=job["rows"] == "packed",
        max_length=None,
        gradient_checkpointing=job["recompute"] == "yes",
        learning_rate=job["lr"],
        optim="adamw_torch_fused",
        ddp_backend="gloo" if ranks > 1 else None,
        ddp_find_unused_parameters=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = CountingTrainer(
        # `add_lora` only tells peft which weights to adapt.
        model=add_lora(model, job["lora_rank"]),
        args=config,
        train_dataset=datasets.Dataset.from_list(job["chats"]),
        processing_class=transformers.AutoTokenizer.from_pretrained(job["model"]),
    )
    trainer.metrics = folder / "run/metrics.jsonl"
    trainer.train()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
