"""What each rank does in a run: check the inputs, take the steps, export."""

import logging
import time
from pathlib import Path
from typing import Any

import torch
import transformers

import sennit
from sennit.train.data import PackedBatches, tokenize
from sennit.train.folder import RunFolder
from sennit.train.model import open_tokenizer, open_trainable_model
from sennit.train.optimizer import build_optimizer, learning_rate
from sennit.train.progress import RunProgress
from sennit.train.settings import Settings, TrainOptions
from sennit.train.text import read_text
from sennit.world import World


def train_rank(settings: Settings, options: TrainOptions) -> None:
    world = World.join()
    leads = world.rank == 0
    if not leads:
        # Every rank would give the same warnings.
        logging.getLogger("sennit").setLevel(logging.ERROR)
        transformers.logging.set_verbosity_error()
    folder = RunFolder(settings.out)
    with world.together():
        if leads:
            folder.check(settings.overwrite, [Path(settings.model), settings.data])
        text = read_text(settings.data)
        model = open_trainable_model(settings)
        tokenizer = open_tokenizer(settings)
        tokens = tokenize(text, tokenizer, model.get_input_embeddings().weight.shape[0])
    keywords = options.keywords(world.device.type)
    if leads:
        print(_summary(model, len(tokens), settings, world, keywords), flush=True)

    optimizer = build_optimizer(model, settings)
    # The engine takes the seed of its dropout as it is made.
    torch.manual_seed(settings.seed)
    engine = sennit.parallelize(model, optimizer, **keywords)
    batches = PackedBatches(tokens, settings.batch, settings.seq_len, settings.seed)
    with RunProgress(settings.steps, visible=leads) as progress:
        for step in range(1, settings.steps + 1):
            metrics = _take_step(engine, optimizer, batches.batch(step - 1), learning_rate(step, settings))
            with world.together():
                if leads:
                    # An earlier run gives way only to one that has shown that it can take a step.
                    if step == 1:
                        folder.start(settings.overwrite)
                    folder.record({"step": step, **metrics})
            progress.show(step, metrics["loss"], metrics["tokens_per_second"])

    engine.export(folder.model, settings.export_dtype)
    with world.together():
        if leads:
            tokenizer.save_pretrained(folder.model)
            print(f"The model is in {folder.model}, and the metrics are in {folder.metrics}.", flush=True)


def _take_step(
    engine: Any, optimizer: torch.optim.Optimizer, batch: dict[str, torch.Tensor], lr: float
) -> dict[str, Any]:
    for group in optimizer.param_groups:
        group["lr"] = lr
    started = time.perf_counter()
    report = engine.step(batch)
    return {
        "loss": report.loss,
        "aux_loss": report.aux_loss,
        "grad_norm": report.grad_norm,
        "lr": lr,
        "tokens": report.tokens,
        "tokens_per_second": batch["input_ids"].numel() / (time.perf_counter() - started),
        "skipped": report.skipped,
        "z_loss": report.z_loss,
        "dropped": report.dropped,
        "tokens_per_expert": report.tokens_per_expert,
    }


def _summary(model: torch.nn.Module, tokens: int, settings: Settings, world: World, keywords: dict[str, Any]) -> str:
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    epochs = settings.steps * settings.batch * settings.seq_len / tokens
    layout = sennit.Layout(world.size, tp=keywords["tp"], pp=keywords["pp"])
    return (
        f"Model: {type(model).__name__}, {total:,} parameters, {trainable:,} trainable\n"
        f"Data:  {tokens:,} tokens, {epochs:,.2f} epochs in {settings.steps:,} steps\n"
        f"Ranks: {world.size} on {world.device.type}, in {keywords['precision']}, "
        f"with dp={layout.dp}, tp={layout.tp}, pp={layout.pp} and ep={keywords['ep']}"
    )
