"""Lays a model out over the ranks."""

import logging
import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from sennit.engine.balancing import Balancing
from sennit.engine.batch import Batch
from sennit.engine.compiling import compile_dense_parts
from sennit.engine.engine import Engine
from sennit.engine.experts import Experts, expert_layouts, require_movable
from sennit.engine.head import Vocabulary
from sennit.engine.loading import Loader
from sennit.engine.parts import Parts
from sennit.engine.passes import Passes, Randomness, Root
from sennit.engine.rebalance import Rebalancer
from sennit.engine.runners import PipelineRunner, Runner
from sennit.engine.splitting import apply_splits, plan_splits
from sennit.engine.staging import Probe, Staging, Survey
from sennit.engine.structure import check_model, find_block_lists, recompute_in_backward
from sennit.engine.task import CountFunction, LossFunction, Task
from sennit.errors import ModelError, OptionError
from sennit.hf import traits
from sennit.hf.host_checks import HostChecks
from sennit.hf.lora import adopt
from sennit.hf.precision import mark_exceptions
from sennit.hf.rotary import forget_earlier_passes
from sennit.kernels.grouped import require_triton
from sennit.kernels.products import tune_linear_layers
from sennit.layout import Layout
from sennit.moe.sharded import ShardedStacks
from sennit.options import Options
from sennit.pipeline.schedule import Scheduler
from sennit.weights import Weight, list_weights, skeleton_of
from sennit.world import World
from sennit.zero.optimizer import check_optimizer, rebind
from sennit.zero.storage import DTYPES, Storage
from sennit.zero.update import LossScale, Updater

log = logging.getLogger("sennit")


def parallelize(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    *,
    loss_fn: LossFunction | None = None,
    count_fn: CountFunction | None = None,
    tp_plan: Mapping[str, str] | None = None,
    example: Batch | None = None,
    **options: Any,
) -> Engine:
    """Lays out `model` over all ranks and rebinds `optimizer`, both in place. See `Options` for the options.

    `loss_fn(output, micro_batch)` gives a summed loss, and `count_fn(batch)` what to divide the batch's sum by. The
    defaults are the model's own loss, and the number of label tokens. `tp_plan` says how to split a model of one's
    own, and `example` is a small batch to trace it with, where its stages cannot be found without one.
    """
    settings = Options.from_keywords(options)
    layout = Layout.of(World.expected_size(), settings)

    # Everything that can be refused is refused here, before any collective and before the model is touched.
    if not isinstance(model, nn.Module):
        raise ModelError(f"The model is a {type(model).__name__}. Pass an nn.Module, such as open_model gives.")
    if any(vars(module).get("_sennit_laid_out") for module in model.modules()):
        raise ModelError("This model has been through parallelize already. Pass a fresh one.")
    given, adoption = model, adopt(model, moves_biases=settings.balance == "bias")
    model = adoption.model
    weights = list_weights(model)
    check_model(model, weights, layout)
    by_tensor = {weight.installed: weight for weight in weights}
    is_split = settings.ep * settings.tp > 1 or (layout.dp > 1 and settings.zero > 0)
    is_reshaped = any(old.shape != new.shape for old, (new, _) in adoption.replaced.items())
    check_optimizer(optimizer, set(given.parameters()), is_split or is_reshaped)
    layouts = expert_layouts(model, layout)
    if settings.rebalance_every:
        require_movable(model, layouts)
    blocks = [block for block_list in find_block_lists(model) for block in block_list]
    if (settings.recompute or settings.compile) and not blocks:
        asked = "recompute" if settings.recompute else "compile"
        raise ModelError(f"{asked}=True, but the model has no blocks. Keep its layers in an nn.ModuleList.")
    mark_exceptions(model, weights, DTYPES[settings.precision])
    balancing = Balancing(model, weights, settings)
    splits = plan_splits(model, settings.tp, tp_plan)
    task, loader, skeleton = Task(model, loss_fn, count_fn), Loader(model, weights, adoption.fresh), skeleton_of(model)
    inputs = None if example is None else task.inputs(example, with_loss=True)
    staging = Staging(Survey(skeleton, inputs), settings) if settings.pp > 1 else None

    world = World.join()
    seed = _agree(world, settings, weights)
    if settings.kernels == "triton":
        with world.together():
            require_triton(world.device, settings.precision)
    if not balancing.has_balance_term and settings.balance_weight and world.rank == 0:
        log.warning("balance_weight has no effect: there is no balance term. Use balance='layer' for one.")
    if settings.rebalance_every and settings.ep == 1 and world.rank == 0:
        log.warning("rebalance_every has no effect: with ep=1 every rank has all experts.")
    vars(model)["_sennit_laid_out"] = True
    adoption.hand_over(optimizer)
    data, tensor = (world.split(layout.groups(axis)) for axis in ("dp", "tp"))
    for weight in weights:
        weight.replicas = data
    if staging:
        staging.place(weights, layout, world)
    experts = Experts(model, weights, layouts, world, tensor)
    for layer in experts.layers:
        if isinstance(layer, ShardedStacks):
            layer.stacked.kernels = settings.kernels
    vocabulary = Vocabulary(model, weights, tensor)
    placed = experts.weights | vocabulary.weights
    apply_splits(splits, model, [weight for weight in weights if weight not in placed], tensor, world)
    if settings.compile:
        compile_dense_parts(model, blocks)
    elif world.device.type == "cpu" and settings.schedule != "zero-bubble":
        # Zero-bubble comes to each layer twice, and a function of our own cannot tell which gradient is wanted.
        tune_linear_layers(model)
    if traits.take_over_recomputation(model) or settings.recompute:
        for block in blocks:
            recompute_in_backward(block, world.device)
    for rotary in balancing.rotaries:
        forget_earlier_passes(rotary)

    root, dtype = Root(model), DTYPES[settings.precision]
    if staging:
        staging.fill_in(weights, world.device, dtype)
        blocks = staging.running_on(layout.stage(world.rank), model, blocks)
    # A model of one's own may skip a block on some ranks. As one unit it stays safe, where the stage allows that.
    dense_units = blocks if settings.zero >= 2 or traits.inner_stock_models(model) else []
    units = [*experts.units, *((block, data) for block in dense_units), (root, data)]
    storage = Storage(weights, units, world, settings.zero, dtype)
    experts.attach_sinks(storage)
    _move_other_buffers(model, world.device)
    loader.fill(world, experts.built_here, seed)
    storage.refresh()
    rebind(optimizer, by_tensor)

    watch = balancing.watch()
    passes = Passes(root, task, vocabulary, watch, balancing.terms, Randomness(seed, world.device), world.device, dtype)
    if world.device.type != "cpu" and traits.stock_model(model) is not None:
        passes.host_checks = HostChecks(blocks)
    updater = Updater(weights, storage, optimizer, settings.clip, LossScale.for_precision(settings.precision))
    # Where the objective depends on which rows share a micro-batch, that must not follow the layout.
    micro_batch = settings.micro_batch or (1 if balancing.couples_rows else None)
    runner = Runner(passes, storage)
    if staging:
        scheduler = Scheduler(settings.schedule, world.split(layout.groups("pp")), world.device, experts.sinks)
        runner = PipelineRunner(passes, storage, world, staging, Probe(skeleton, world.device, dtype), scheduler)
    rebalancer = Rebalancer(experts, storage, optimizer, layout, world, settings.rebalance_every)
    laid_out = layout, world, data, tensor, skeleton, weights, storage
    return Engine(Parts(*laid_out, updater, passes, balancing, runner, micro_batch, rebalancer, adoption.adapter))


def _agree(world: World, settings: Options, weights: list[Weight]) -> int:
    """Refuses ranks that were given different jobs. Returns the seed that they will share."""
    model = zlib.crc32(repr([(w.name, w.shape, w.dtype, w.trainable) for w in weights]).encode())
    (options, first_model, seed), *others = world.gather_objects((settings, model, torch.initial_seed()))
    for rank, (other_options, other_model, _) in enumerate(others, start=1):
        if other_options != options:
            raise OptionError(
                f"Rank 0 has {options}, but rank {rank} has {other_options}. Pass the same on every rank."
            )
        if other_model != first_model:
            raise ModelError(f"The models of ranks 0 and {rank} differ in their weights' names, shapes or freezing.")
    return seed


def _move_other_buffers(model: nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name in module._non_persistent_buffers_set:
            if (buffer := module._buffers.get(name)) is not None:
                module._buffers[name] = buffer.to(device)
