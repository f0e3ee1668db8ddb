"""Gets a rank ready for its first step: checks the inputs, lays the model out and loads the newest checkpoint."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from sennit.core.layout import Layout
from sennit.core.world import World
from sennit.data.cache import prepare
from sennit.data.separation import can_separate_documents
from sennit.engine import parallelize
from sennit.files.checkpoint.state import newest_state
from sennit.model.flops import FlopCounter
from sennit.train.fitting import fit
from sennit.train.folder import RunFolder
from sennit.train.model import open_tokenizer, open_trainable_model, with_adapters
from sennit.train.optimizer import build_optimizer
from sennit.train.resume import Position, identify, starting_position
from sennit.train.settings import Job


@dataclass(frozen=True)
class Run:
    job: Job
    world: World
    folder: RunFolder
    tokenizer: Any
    corpus: Any
    optimizer: torch.optim.Optimizer
    engine: Any
    start: Position
    flops: FlopCounter


def set_up(job: Job, world: World, cleanup: ExitStack) -> Run | None:
    """None if the folder's run has already finished. The folder stays locked until `cleanup` ends."""
    settings, folder, leads = job.settings, RunFolder(job.settings.out), world.rank == 0
    if not leads:
        # Every rank would give the same warnings.
        logging.getLogger("sennit").setLevel(logging.ERROR)
        transformers.logging.set_verbosity_error()
    with world.together():
        if leads:
            cleanup.enter_context(folder.locked())
            folder.check(settings.overwrite, [Path(settings.model), Path(settings.data)])
    with world.together():
        model = open_trainable_model(settings)
        tokenizer = open_tokenizer(settings, model)
        corpus = prepare(
            settings.data,
            tokenizer,
            job.data,
            seq_len=settings.seq_len,
            seed=settings.seed,
            vocabulary=model.get_input_embeddings().weight.shape[0],
            separates_documents=can_separate_documents(model),
        )
        model = with_adapters(model, settings)
        identity = identify(job, corpus.fingerprint)

    checkpoint = stored = None
    # Rank 0 decides for all, since their views of a shared disk can differ.
    if world.gather_objects(not settings.overwrite and folder.can_resume())[0]:
        checkpoint, state = newest_state(folder.checkpoints, world)
        stored = Position.stored_in(state["extra"], folder.checkpoints)
    start = starting_position(job, identity, corpus.sequences, stored)
    if world.gather_objects(start.step >= start.steps and folder.has_export(start.export_label(settings)))[0]:
        if leads:
            print(f"This run has already finished, at step {start.step}. The model is in {folder.model}.", flush=True)
        return None

    job = fit(job, model, start.micro_batch, world)
    start, keywords = replace(start, micro_batch=job.options.micro_batch), job.options.keywords(world.device.type)
    if leads:
        print(_summary(model, corpus, start.steps, settings.batch, world, keywords), flush=True)
    optimizer, flops = build_optimizer(model, settings), FlopCounter(model)
    # The engine takes the seed of its dropout as it is made.
    torch.manual_seed(settings.seed)
    engine = parallelize(model, optimizer, **keywords)
    if checkpoint and stored:
        engine.load(checkpoint)
        if leads:
            stretched = f" The schedule had {stored.steps} steps, and now spans {start.steps}."
            print(f"Resuming after step {start.step}.{stretched * (stored.steps != start.steps)}", flush=True)
    return Run(job, world, folder, tokenizer, corpus, optimizer, engine, start, flops)


def _summary(model: Any, corpus: Any, steps: int, batch: int, world: World, keywords: dict[str, Any]) -> str:
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    layout = Layout(world.size, tp=keywords["tp"], pp=keywords["pp"])
    return (
        f"Model: {type(model).__name__}, {total:,} parameters, {trainable:,} trainable\n"
        f"Data:  {corpus.summary}\n"
        f"Steps: {steps:,}, which is {steps * batch / corpus.sequences:,.2f} epochs\n"
        f"Ranks: {world.size} on {world.device.type}, in {keywords['precision']}, "
        f"with dp={layout.dp}, tp={layout.tp}, pp={layout.pp} and ep={keywords['ep']}"
    )
