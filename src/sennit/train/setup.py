"""Gets a rank ready for its first step: checks the inputs, lays the model out and loads the newest checkpoint."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from textwrap import indent
from typing import Any

import torch
import transformers

from sennit.core.layout import Layout
from sennit.core.world import World
from sennit.data.mix import Batch, Mix, prepare
from sennit.data.summary import marked, rows_of, summary
from sennit.engine import parallelize
from sennit.errors import OptionError
from sennit.files.checkpoint.state import newest_state
from sennit.files.opening import describe_files
from sennit.model.flops import FlopCounter
from sennit.model.origin import find_origins
from sennit.model.towers import find_towers
from sennit.objective.preference import PreferenceLoss, count_pairs
from sennit.train.fitting import fit
from sennit.train.folder import RunFolder
from sennit.train.model import base_of, open_trainable_model, with_trainable_weights
from sennit.train.optimizer import build_optimizer
from sennit.train.reference import Reference
from sennit.train.resume import (
    Position,
    identify,
    starting_position,
    stored_targets,
    trains_vision,
    with_corrected_tokens,
)
from sennit.train.sampling import Sampler
from sennit.train.settings import Job
from sennit.train.target import can_pack, open_target
from sennit.train.teacher import lay_out_teacher, open_teacher


@dataclass(frozen=True)
class Run:
    job: Job
    world: World
    folder: RunFolder
    tokenizer: Any
    corpus: Mix
    optimizer: torch.optim.Optimizer
    engine: Any
    start: Position
    flops: FlopCounter
    generation: Any
    """The generation config, if the run has changed it."""
    reference: Reference | None
    sampler: Sampler | None

    def batch(self, place: int) -> Batch:
        rows = self.job.settings.batch
        return (
            self.reference.batch_of(self.corpus.in_stream(place, rows))
            if self.reference
            else self.corpus.batch(place, rows)
        )

    def held_out_batches(self) -> Iterator[Batch]:
        rows = self.job.settings.batch
        return (
            map(self.reference.batch_of, self.corpus.held_out(rows))
            if self.reference
            else self.corpus.held_out_batches(rows)
        )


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
            folder.check(settings.overwrite, job.inputs())

    checkpoint, stored, targets = None, None, list[str]()
    # Rank 0 decides for all, since their views of a shared disk can differ.
    if world.gather_objects(not settings.overwrite and folder.can_resume())[0]:
        checkpoint, state = newest_state(folder.checkpoints, world)
        stored = Position.stored_in(state["extra"], folder.checkpoints)
        targets = stored_targets(settings, stored, state["model"])
    if not settings.optimizer and (stored or not settings.auto):
        job = replace(job, settings=replace(settings, optimizer=stored.identity["optimizer"] if stored else "adamw"))
    with world.together():
        model = open_trainable_model(settings)
        stock, train_vision = base_of(model), trains_vision(settings, stored)
        commit = find_origins(stock)[stock][0].commit or settings.revision
        target = open_target(
            stock,
            settings.model,
            commit,
            settings.trust_remote_code,
            job.data.chat_template,
            settings.seq_len,
            settings.add_token,
            lenient=bool(stored and stored.is_lenient),
        )
        model = with_trainable_weights(model, settings, train_vision, targets)
        teacher = open_teacher(settings, target.tokenizer) if settings.teacher else None
        if teacher is not None and not can_pack(base_of(teacher)):
            target = replace(target, separates_documents=False)
        corpus = prepare(settings.data, target, job.data, settings.seed)
        sampler = Sampler(settings.sample_prompts, corpus, settings.sample_tokens) if settings.sample_prompts else None
        if settings.eval_every and not (corpus.has_held_out or sampler):
            raise OptionError(
                f"eval_every={settings.eval_every} has nothing to measure. Add --held-out or --eval-data."
            )
        if corpus.target.processor and job.options.cp > 1:
            raise OptionError(f"{settings.data} has images, and cp={job.options.cp} shares out only text. Use --cp 1.")
        generation = _stopping_at(corpus.new_stop_ids, stock.generation_config, target.stop_ids)
        identity = identify(job, corpus.fingerprint, target.lenient, train_vision)
        if stored:
            stored = with_corrected_tokens(stored, identity, job, corpus, folder.stored_options())
    start = starting_position(job, identity, corpus.sequences, stored)
    if world.gather_objects(start.step >= start.steps and folder.has_export(start.export_label(settings)))[0]:
        if leads:
            print(f"This run has already finished, at step {start.step}. The model is in {folder.model}.", flush=True)
        return None

    job = fit(job, model, start.micro_batch, world, corpus.target.processor is not None, teacher)
    settings, start = job.settings, replace(start, identity=start.identity | {"optimizer": job.settings.optimizer})
    start, keywords = replace(start, micro_batch=job.options.micro_batch), job.options.keywords(world.device.type)
    if leads:
        print(_summary(model, corpus, start.steps, settings.batch, world, keywords), flush=True)
    optimizer, flops = build_optimizer(model, settings, keywords["precision"]), FlopCounter(model)
    if teacher is not None:
        keywords["teacher"] = lay_out_teacher(teacher, keywords)
    if is_dpo := job.data.objective == "dpo":
        keywords |= {"token_loss_fn": PreferenceLoss(settings.dpo_beta, settings.dpo_loss), "count_fn": count_pairs}
        # Dropout would make the model differ from its reference before it has learned anything.
        model.eval()
    # The engine takes the seed of its dropout as it is made.
    torch.manual_seed(settings.seed)
    engine = parallelize(model, optimizer, **keywords)
    reference = (
        Reference(corpus, f"{identity['model']} {identity['override']} {identity['quantize']}") if is_dpo else None
    )
    if reference:
        if stored:
            reference.load(folder.reference, world)
        ahead = corpus.in_stream(start.place, max(0, start.steps - start.step) * settings.batch)
        reference.complete(engine, itertools.chain(ahead, *corpus.held_out(settings.batch)), settings.batch)
    if checkpoint and stored:
        engine.load(checkpoint, optimizer=settings.optimizer == stored.identity["optimizer"])
        if leads:
            stretched = f" The schedule had {stored.steps} steps, and now spans {start.steps}."
            print(f"Resuming after step {start.step}.{stretched * (stored.steps != start.steps)}", flush=True)
    if leads and engine.kernels:
        chosen = dict.fromkeys(f"{name.partition(' (')[0]}: {kernel}" for name, kernel in engine.kernels.items())
        print(f"Kernels: {'; '.join(chosen)}", flush=True)
    return Run(
        job, world, folder, target.tokenizer, corpus, optimizer, engine, start, flops, generation, reference, sampler
    )


def _stopping_at(new: list[int], generation: Any, known: tuple[int, ...]) -> Any:
    """Makes the model's generation config stop at these tokens too. None if it needs no change."""
    if not new:
        return None
    generation.eos_token_id = [*known, *new]
    return generation


def _summary(model: Any, corpus: Mix, steps: int, batch: int, world: World, keywords: dict[str, Any]) -> str:
    total = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    row = marked(next(rows_of(corpus.parts[0].corpus, corpus.target.tokenizer)), longest_run=300)
    layout = Layout(world.size, tp=keywords["tp"], pp=keywords["pp"], cp=keywords["cp"])
    shares = f", cp={layout.cp}" * (layout.cp > 1)
    notes = "".join(f"       {note}\n" for note in _notes_on(base_of(model)) if note)
    return (
        f"Model: {type(model).__name__}, {total:,} parameters, {trainable:,} trainable\n{notes}"
        f"Data:  {indent(summary(corpus), ' ' * 7).lstrip()}\n"
        f"A row, with the learned tokens in ⟦ ⟧:\n{indent(row, '    ')}\n"
        f"Steps: {steps:,}, which is {steps * batch / corpus.sequences:,.2f} epochs\n"
        f"Ranks: {world.size} on {world.device.type}, in {keywords['precision']}, "
        f"with dp={layout.dp}, tp={layout.tp}, pp={layout.pp}{shares} and ep={keywords['ep']}"
    )


def _notes_on(stock: Any) -> list[str]:
    towers = find_towers(stock)
    frozen = [path for path, tower in towers.items() if not any(each.requires_grad for each in tower.parameters())]
    return [describe_files(stock), f"Frozen, without --train-vision: {', '.join(frozen)}." if frozen else ""]
