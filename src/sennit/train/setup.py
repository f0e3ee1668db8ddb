"""Gets a rank ready for its first step.

In order: find any stored run, open the model without its weights, read the data, compare all that with the stored
run, settle the layout, lay the model out, and load the checkpoint. No entry of the run folder changes on the way.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from sennit.core.stopwatch import Stopwatch
from sennit.core.storage import Place
from sennit.core.world import World
from sennit.data.target import Target
from sennit.engine import parallelize
from sennit.engine.engine import Engine
from sennit.errors import DataError, OptionError
from sennit.files.adapter_serving import Serving, serving_of
from sennit.files.checkpoint.state import newest_state
from sennit.model.building.origin import find_origins
from sennit.model.lora.wrapping import adopt
from sennit.plan.flops import FlopCounter
from sennit.routing.balancing import has_balance_term
from sennit.train.batches import BatchSource, RunParts, TrainingData
from sennit.train.defaults import (
    QAT_FOR_EXPORT,
    require_busy_ranks,
    with_defaults,
    with_rate,
    with_stored_values,
    with_whole_examples,
)
from sennit.train.fitting import fit
from sennit.train.folder import RunFolder
from sennit.train.model import base_of, with_trainable_weights
from sennit.train.objectives import objective_of
from sennit.train.objectives.base import Objective
from sennit.train.optimizer import build_optimizer
from sennit.train.resume import (
    Position,
    identify,
    starting_position,
    stored_targets,
    trains_vision,
)
from sennit.train.sample_prompts import SamplePrompts
from sennit.train.settings import Job, Settings
from sennit.train.start_checks import Sizes, require_room, require_shared_folder, saves_in_background
from sennit.train.summary import describe_run, describe_serving
from sennit.train.target import base_stop_ids, open_target


@dataclass(frozen=True)
class Run:
    job: Job
    world: World
    folder: RunFolder
    objective: Objective
    data: TrainingData
    batches: BatchSource
    optimizer: torch.optim.Optimizer
    engine: Engine
    start: Position
    flops: FlopCounter
    stopwatch: Stopwatch
    generation: Any
    """The generation config, if the run has changed it."""
    sample_prompts: SamplePrompts | None
    also_merges: bool
    """Whether the merged model is written beside the adapter."""
    saves_in_background: bool


class StoredRun(NamedTuple):
    checkpoint: Place
    state: dict[str, Any]
    position: Position
    lora_targets: list[str]


def set_up(job: Job, world: World, cleanup: ExitStack) -> Run | None:
    """None if the folder's run has already finished. The folder stays locked until `cleanup` ends."""
    objective = objective_of(job)
    job = with_whole_examples(job, objective)
    folder = _claim_folder(job, world, cleanup)
    stored = _find_stored_run(job.settings, folder, world)
    if stored:
        job = with_stored_values(job, stored.position.identity, _on_first(world, folder.stored_options))
    has_default_batch = job.settings.batch is None
    if has_default_batch and not job.settings.auto:
        require_busy_ranks(job, objective, world.size)
    job = with_defaults(job, is_new=stored is None)
    objective.settings = job.settings

    with world.together():
        train_vision = trains_vision(job.settings, stored.position if stored else None)
        model, target = _open_model(job, objective, stored, train_vision)
        fitted = objective.fit_target(target)
    data = objective.open_data(model, fitted, world, cleanup)
    with world.together():
        sample_prompts = _open_sample_prompts(job, data)
        _check_data(job, data)
    identity = _on_first(world, lambda: identify(job, data.fingerprint, train_vision))
    identity |= {"packs_chats_whole": target.packs_chats_whole, "sharded": target.is_sharded}
    if len(set(world.gather_objects(data.fingerprint))) > 1:
        raise DataError(
            f"The machines have different data under the name {job.settings.data}. Give all the same files."
        )
    stock = base_of(model)
    generation = _stopping_at(data, stock.generation_config) if stock.can_generate() else None
    identity |= objective.identity(world)
    start = starting_position(job, identity, data.sequences, stored.position if stored else None)
    job = with_rate(job, objective, is_adapter=stock is not model, steps=start.steps)
    serving = _serving_of(model, job)
    also_merges = bool(serving.obstacles) and _on_first(world, folder.may_write_merged)
    label = start.export_label(job.settings)
    if start.step >= start.steps and _on_first(world, lambda: folder.has_export(label, also_merges)):
        say(world, f"This run has already finished, at step {start.step}. The model is in {folder.model}.")
        return None

    job = fit(job, objective, model, start.micro_batch, world, data, has_default_batch)
    settings = objective.settings = job.settings
    identity = start.identity | {"optimizer": settings.optimizer, "lr": settings.lr}
    start = replace(start, identity=identity, micro_batch=job.options.micro_batch)
    origin, _ = find_origins(stock)[stock]
    sizes = Sizes.of(model, settings, stock is not model, also_merges, origin.usual_dtype.itemsize)
    _on_first(world, lambda: require_room(folder, sizes, settings, start))
    in_background = saves_in_background(settings, folder, sizes, world)
    keywords = job.options.keywords(world.device.type)
    say(world, _on_first(world, lambda: describe_run(model, data, objective, start, world, keywords)))
    if note := describe_serving(serving, folder, also_merges):
        say(world, note)
    if data.longest_sequence > data.seq_len:
        keywords["apart_from"] = keywords["apart_from"] or data.seq_len
    if stored and _has_stored_balance(job, stored) and not has_balance_term(stock, job.options):
        # A run may have been stored with a weight for no term, which a new one would be refused for.
        keywords["balance_weight"] = None
    optimizer = build_optimizer(model, settings, keywords["precision"])
    flops = FlopCounter(model)
    keywords |= objective.loss_keywords(model, keywords)
    # The engine takes the seed of its dropout as it is made.
    torch.manual_seed(settings.seed)
    engine = parallelize(model, optimizer, **keywords)

    stopwatch = Stopwatch(torch.device("cpu"))
    batches = objective.batch_source(RunParts(engine, start, folder, stopwatch, cleanup))
    engine.rank_state.guard_saves(folder.require_lock)
    if stored:
        has_same_optimizer = settings.optimizer == stored.position.identity["optimizer"]
        engine.rank_state.restore(stored.checkpoint, stored.state, has_same_optimizer)
        message = f"Resuming after step {start.step}."
        if stored.position.steps != start.steps:
            message += f" The schedule had {stored.position.steps} steps, and now spans {start.steps}."
        say(world, message)
    if engine.kernels:
        chosen = dict.fromkeys(f"{name.partition(' (')[0]}: {kernel}" for name, kernel in engine.kernels.items())
        say(world, f"Kernels: {'; '.join(chosen)}")
    return Run(
        job,
        world,
        folder,
        objective,
        data,
        batches,
        optimizer,
        engine,
        start,
        flops,
        stopwatch,
        generation,
        sample_prompts,
        also_merges,
        in_background,
    )


def say(world: World, message: str) -> None:
    if world.rank == 0:
        print(message, flush=True)


def _on_first(world: World, look: Callable[[], Any]) -> Any:
    """Rank 0 looks for all, since their views of a shared disk can differ, and each look at a store is a request."""
    with world.together():
        found = look() if world.rank == 0 else None
    return world.from_first(found)


def _claim_folder(job: Job, world: World, cleanup: ExitStack) -> RunFolder:
    folder = RunFolder(job.settings.out)
    with world.together():
        if world.rank == 0:
            cleanup.enter_context(folder.locked())
            folder.check(job.settings.overwrite, job.inputs())
    require_shared_folder(folder, world)
    return folder


def _find_stored_run(settings: Settings, folder: RunFolder, world: World) -> StoredRun | None:
    if settings.overwrite or not _on_first(world, folder.can_resume):
        return None
    checkpoint, state = newest_state(folder.checkpoints, world)
    position = Position.stored_in(state["extra"], folder.checkpoints)
    return StoredRun(checkpoint, state, position, stored_targets(settings, position, state["model"]))


def _open_model(job: Job, objective: Objective, stored: StoredRun | None, train_vision: bool) -> tuple[Any, Target]:
    """The model, with any adapters but with no weights read, and what its tokens have to fit."""
    settings = job.settings
    model = objective.open_model(is_resumed=stored is not None)
    stock = base_of(model)
    origin, _ = find_origins(stock)[stock]
    target = open_target(
        objective.language_model(stock),
        settings.model,
        origin.commit or settings.revision,
        settings.trust_remote_code,
        job.data.chat_template,
        settings.seq_len,
        settings.add_token,
    )
    target = _with_sharing(target, job, stored)
    model = with_trainable_weights(model, settings, train_vision, stored.lora_targets if stored else [])
    if base_of(model) is not model and stock.can_generate():
        target = replace(target, base_stop_ids=base_stop_ids(stock))
    return model, target


def _with_sharing(target: Target, job: Job, stored: StoredRun | None) -> Target:
    """The sequences do not follow `share_prefixes`, since the result would then follow it too."""
    if job.settings.lora_dropout:
        target = replace(target, packs_chats_whole=False, runs_apart="of --lora-dropout")
    if job.settings.teacher:
        # A teacher that could not share would get sequences that are several times too long.
        target = replace(target, packs_chats_whole=False)
    if stored:
        identity = stored.position.identity
        target = replace(target, packs_chats_whole=identity["packs_chats_whole"], is_sharded=identity["sharded"])
    return target if job.options.share_prefixes else replace(target, runs_apart="of --no-share-prefixes")


def _serving_of(model: Any, job: Job) -> Serving:
    """What stands between the run's adapter and an inference server. Nothing does, if it exports a whole model."""
    adoption = adopt(model, moves_biases=job.options.balance == "bias")
    is_rounded = job.options.qat or job.settings.export_dtype in QAT_FOR_EXPORT
    if adoption.adapter is None or job.settings.merge or is_rounded:
        return Serving()
    return serving_of(adoption.adapter, adoption.model)


def _open_sample_prompts(job: Job, data: TrainingData) -> SamplePrompts | None:
    file = job.settings.sample_prompts
    return SamplePrompts(file, data, job.settings.sample_tokens) if file else None


def _has_stored_balance(job: Job, stored: StoredRun) -> bool:
    return all(stored.position.identity[name] == getattr(job.options, name) for name in ("balance", "balance_weight"))


def _check_data(job: Job, data: TrainingData) -> None:
    settings = job.settings
    if settings.eval_every and not (data.has_held_out or settings.sample_prompts):
        raise OptionError(f"eval_every={settings.eval_every} has nothing to measure. Add --held-out or --eval-data.")
    if data.target.processor and job.options.cp > 1:
        raise OptionError(f"{settings.data} has images, and cp={job.options.cp} shares out only text. Use --cp 1.")


def _stopping_at(data: TrainingData, generation: Any) -> Any:
    """Makes the model's generation config stop where answers end. None if the export would have that anyway."""
    target = data.target
    if data.new_stop_ids:
        generation.eos_token_id = [*target.stop_ids, *data.new_stop_ids]
        return generation
    # An adapter that is trained on may have brought stop tokens of its own.
    return generation if target.base_stop_ids not in (None, target.stop_ids) else None
