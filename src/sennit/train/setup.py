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
from sennit.data.notes import Rules
from sennit.data.summary import marked, rows_of, summary
from sennit.engine import parallelize
from sennit.errors import OptionError
from sennit.files.checkpoint.state import newest_state
from sennit.files.opening import describe_files
from sennit.model.flops import FlopCounter
from sennit.model.origin import find_origins
from sennit.model.towers import find_towers
from sennit.objective.balancing import has_balance_term
from sennit.objective.preference import PreferenceLoss, count_pairs
from sennit.train.defaults import require_busy_ranks, with_defaults, with_rate, with_stored_values
from sennit.train.fitting import fit
from sennit.train.folder import RunFolder
from sennit.train.model import base_of, context_of, open_trainable_model, with_trainable_weights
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
from sennit.train.settings import Job, Settings
from sennit.train.target import base_stop_ids, can_pack, open_target
from sennit.train.teacher import digest_of, lay_out_teacher, open_teacher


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

    def batch(self, position: Position) -> Batch:
        rows = position.rows_after(self.job.settings.batch_size)
        if self.reference:
            return self.reference.batch_of(self.corpus.in_stream(position.place, rows))
        return self.corpus.batch(position.place, rows)

    def held_out_batches(self) -> Iterator[Batch]:
        rows = self.job.settings.batch_size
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
        job = with_stored_values(job, stored.identity, world.gather_objects(folder.stored_options())[0])
    has_default_batch = job.settings.batch is None
    if has_default_batch and not settings.auto:
        require_busy_ranks(job, world.size)
    job = with_defaults(job, is_new=stored is None)
    settings = job.settings
    with world.together():
        model = open_trainable_model(settings, is_resumed=stored is not None)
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
            stored.rules if stored else Rules.CURRENT,
        )
        model = with_trainable_weights(model, settings, train_vision, targets)
        if is_adapter := base_of(model) is not model:
            target = replace(target, base_stop_ids=base_stop_ids(stock))
        teacher = open_teacher(settings, target.tokenizer, target.vocabulary) if settings.teacher else None
        if teacher is not None:
            separates = target.separates_documents and can_pack(base_of(teacher))
            context = min(target.context, context_of(base_of(teacher)) or target.context)
            target = replace(target, separates_documents=separates, context=context)
        corpus = prepare(settings.data, target, job.data, settings.seed)
        sampler = Sampler(settings.sample_prompts, corpus, settings.sample_tokens) if settings.sample_prompts else None
        if settings.eval_every and not (corpus.has_held_out or sampler):
            raise OptionError(
                f"eval_every={settings.eval_every} has nothing to measure. Add --held-out or --eval-data."
            )
        if corpus.target.processor and job.options.cp > 1:
            raise OptionError(f"{settings.data} has images, and cp={job.options.cp} shares out only text. Use --cp 1.")
        generation = _stopping_at(corpus, stock.generation_config)
        identity = identify(job, corpus.fingerprint, target.rules, train_vision)
        if stored:
            stored = with_corrected_tokens(stored, identity, job, corpus, folder.stored_options())
    if teacher is not None:
        identity["teacher_weights"] = digest_of(teacher, str(settings.teacher), world)
    start = starting_position(job, identity, corpus.sequences, stored)
    job = with_rate(job, is_adapter, start.steps)
    if world.gather_objects(start.step >= start.steps and folder.has_export(start.export_label(settings)))[0]:
        if leads:
            print(f"This run has already finished, at step {start.step}. The model is in {folder.model}.", flush=True)
        return None

    job = fit(job, model, start.micro_batch, world, corpus, teacher, has_default_batch)
    settings = job.settings
    start = replace(start, identity=start.identity | {"optimizer": settings.optimizer, "lr": settings.lr})
    start, keywords = replace(start, micro_batch=job.options.micro_batch), job.options.keywords(world.device.type)
    if leads:
        print(_summary(model, corpus, start, settings, world, keywords), flush=True)
    optimizer, flops = build_optimizer(model, settings, keywords["precision"]), FlopCounter(model)
    if corpus.longest_sequence > corpus.seq_len:
        keywords["apart_from"] = keywords["apart_from"] or corpus.seq_len
    if target.rules is not Rules.CURRENT and not has_balance_term(stock, job.options):
        keywords["balance_weight"] = None  # Such a run began when that was no error.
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
        end = start.end or start.place + (start.steps - start.step) * settings.batch_size
        ahead = corpus.in_stream(start.place, max(0, end - start.place))
        reference.complete(engine, itertools.chain(ahead, *corpus.held_out(settings.batch_size)), settings.batch_size)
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


def _stopping_at(corpus: Mix, generation: Any) -> Any:
    """Makes the model's generation config stop where answers end. None if the export would have that anyway."""
    target = corpus.target
    if corpus.new_stop_ids:
        generation.eos_token_id = [*target.stop_ids, *corpus.new_stop_ids]
        return generation
    # An adapter that is trained on may have brought stop tokens of its own.
    return generation if target.base_stop_ids not in (None, target.stop_ids) else None


def _summary(
    model: Any, corpus: Mix, start: Position, settings: Settings, world: World, keywords: dict[str, Any]
) -> str:
    epochs = (start.end or start.steps * settings.batch_size) / corpus.sequences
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
        f"Steps: {start.steps:,}, which is {epochs:,.2f} epochs, of {settings.batch} sequences "
        f"at a rate of {settings.lr:g}\n"
        f"Ranks: {world.size} on {world.device.type}, in {keywords['precision']}, "
        f"with dp={layout.dp}, tp={layout.tp}, pp={layout.pp}{shares} and ep={keywords['ep']}"
    )


def _notes_on(stock: Any) -> list[str]:
    towers = find_towers(stock)
    frozen = [path for path, tower in towers.items() if not any(each.requires_grad for each in tower.parameters())]
    return [describe_files(stock), f"Frozen, without --train-vision: {', '.join(frozen)}." if frozen else ""]
