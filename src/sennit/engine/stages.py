"""`parallelize`: plans, joins the ranks, applies the plans, and loads the weights."""

import logging
import socket
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from sennit.core.groups import Groups
from sennit.core.layout import Layout
from sennit.core.memory import host_memory
from sennit.core.region import Region
from sennit.core.weights import Weight
from sennit.core.world import World
from sennit.engine.engine import Engine
from sennit.engine.guards import check_parameters
from sennit.engine.step import Step
from sennit.errors import LayoutError, ModelError, OptionError
from sennit.files.checkpoint.base import Base
from sennit.files.loading import Loader
from sennit.kernels.lean_adamw.operation import LeanUpdate
from sennit.kernels.selection.choice import Selection, require_triton
from sennit.model import traits
from sennit.model.activation_checkpointing import outputs_that_backward_never_reads, recompute_in_backward
from sennit.model.attention import avoid_cudnn_attention
from sennit.model.blueprint import LAID_OUT, Blueprint
from sennit.model.compiling import compile_dense_parts
from sennit.model.fused_rope import fuse_rope
from sennit.model.input_offload import InputOffload
from sennit.model.linear import tune_linear_layers
from sennit.model.norms import fuse_norms_on_cpu, fuse_norms_on_gpu
from sennit.model.structure import check_model, find_experts
from sennit.objective.balancing import Balancing
from sennit.objective.batch import Batch
from sennit.objective.objective import Objective
from sennit.objective.router_replay import RouterReplay
from sennit.objective.task import CountFunction, LossFunction, Task, TokenLossFunction
from sennit.optim import LeanAdamW
from sennit.options import Options
from sennit.parallel.apply import Parallel
from sennit.parallel.plan import Plans
from sennit.parallel.zero.optimizer import check_cut_weights, check_optimizer, check_reshaped_weights, rebind
from sennit.parallel.zero.plan import host_bytes

log = logging.getLogger("sennit")


def parallelize(
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None,
    *,
    loss_fn: LossFunction | None = None,
    count_fn: CountFunction | None = None,
    tp_plan: Mapping[str, str] | None = None,
    example: Batch | None = None,
    token_loss_fn: TokenLossFunction | None = None,
    teacher: Engine | None = None,
    **options: Any,
) -> Engine:
    """Lays out `model` over all ranks and rebinds `optimizer`, both in place. See `Options` for the options.

    `loss_fn(output, micro_batch)` gives a summed loss, and `count_fn(batch)` what to divide the batch's sum by. The
    defaults are the model's own loss, and the number of label tokens. `tp_plan` says how to split a model of one's
    own, and `example` is a small batch to trace it with, where its stages cannot be found without one.

    `token_loss_fn(log_probs, micro_batch)` gives a summed loss with no whole logits. With a `teacher`, the loss is the
    KL divergence from its predictions. With no `optimizer`, the model is frozen, to serve as a reference or a teacher.
    """
    # Plan. Everything that can be refused is refused here, before any collective and before the model is touched.
    settings, is_frozen = Options.from_keywords(options), optimizer is None
    if is_frozen and isinstance(model, nn.Module):
        model.requires_grad_(False)
    layout, blueprint = Layout.of(World.expected_size(), settings), Blueprint(model, settings)
    optimizer = torch.optim.SGD([{"params": []}]) if optimizer is None else optimizer
    _check(blueprint, optimizer, layout, is_frozen)
    if teacher is not None:
        _check_teacher(teacher, blueprint, layout)
    task = Task(blueprint.model, loss_fn, count_fn, token_loss_fn, teacher is not None)
    balancing = Balancing(blueprint.model, blueprint.weights, settings)
    if settings.balance_weight and not balancing.has_balance_term:
        raise OptionError(
            f"balance_weight={settings.balance_weight} weighs a balance term, and with balance={settings.balance!r} "
            "this model has none. Use balance='layer' for one, or leave balance_weight out."
        )
    if loss_fn is not None and settings.cp > 1:
        raise OptionError(
            f"loss_fn reads a whole output, and with cp={settings.cp} no rank has one. Use token_loss_fn."
        )
    inputs = None if example is None else task.inputs(example, with_loss=task.uses_own_loss or task.reads_output)
    plans = Plans.of(blueprint, settings, tp_plan, inputs, layout.ranks, loss_fn is None and not World.expects_gpus())
    loader = Loader(blueprint.model, blueprint.weights, blueprint.adoption.fresh)
    for weight in blueprint.weights:
        weight.may_split = weight.trainable and isinstance(optimizer, LeanAdamW)

    # Join the other ranks.
    world = World.join()
    seed = _agree(world, settings, blueprint.weights)
    _check_on_ranks(world, settings)
    _check_shards(plans, blueprint, optimizer, Groups(layout, world.rank), world)

    # Apply. From here on the model and the optimizer change.
    vars(blueprint.model)[LAID_OUT] = True
    blueprint.adoption.hand_over(optimizer)
    parallel = Parallel(plans, blueprint, settings, world)
    _fuse_dense_layers(blueprint, parallel, settings)
    _checkpoint_activations(blueprint, parallel, settings)
    if isinstance(optimizer, LeanAdamW):
        vars(optimizer)["_sennit_kernel"] = parallel.kernels.kernel_for(LeanUpdate(torch.float32))
    selection = Selection(parallel.kernels, settings.kernels, world)
    selection.choose()

    # Load.
    loader.fill(world, parallel.experts.built_here, seed)
    parallel.storage.refresh()
    rebind(optimizer, blueprint.by_tensor, world)
    blueprint.release_originals()
    objective = Objective(task, balancing, RouterReplay(blueprint.model, blueprint.skeleton), settings, parallel)
    base = Base(loader.frozen_from_files(), world)
    step = Step(blueprint, parallel, objective, optimizer, settings, seed)
    if teacher is not None:
        step.teacher = teacher._step
        # Both must run the very same columns.
        step.trims_rows = step.teacher.trims_rows = step.trims_rows and step.teacher.trims_rows
    return Engine(step, base, selection)


def _check(blueprint: Blueprint, optimizer: torch.optim.Optimizer, layout: Layout, is_frozen: bool) -> None:
    check_model(blueprint.model, blueprint.weights, layout.ranks, trains=not is_frozen)
    check_parameters(blueprint.weights)
    check_optimizer(optimizer, set(blueprint.adoption.given.parameters()))
    replaced = blueprint.adoption.replaced.items()
    names = {old: blueprint.by_tensor[new].name for old, (new, _) in replaced if old.shape != new.shape}
    check_reshaped_weights(optimizer, names)


def _check_teacher(teacher: Engine, student: Blueprint, layout: Layout) -> None:
    if not isinstance(teacher, Engine):
        raise OptionError(f"teacher is a {type(teacher).__name__}. Pass parallelize(teacher_model, None, ...).")
    if replace(teacher.layout, ep=1) != replace(layout, ep=1):
        raise LayoutError("The teacher and the student must have the same tp, pp, cp and order. Only ep may differ.")
    models = student.skeleton, teacher._step.blueprint.skeleton
    if not all(map(traits.is_stock_language_model, models)):
        raise ModelError("Distillation needs two of transformers' own causal language models. For others, use loss_fn.")
    ours, theirs = (len(model.get_output_embeddings().weight) for model in models)  # type: ignore[operator]
    if ours != theirs:
        raise ModelError(
            f"The teacher has a vocabulary of {theirs:,}, and the student one of {ours:,}. If only spare rows differ, "
            "call resize_token_embeddings on the smaller. Otherwise choose a teacher with the same tokenizer."
        )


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


def _check_on_ranks(world: World, settings: Options) -> None:
    if settings.kernels == "triton":
        with world.together():
            require_triton(world.device)
    if settings.rebalance_every and settings.ep == 1 and world.rank == 0:
        log.warning("rebalance_every has no effect: with ep=1 every rank has all experts.")


def _check_shards(
    plans: Plans, blueprint: Blueprint, optimizer: torch.optim.Optimizer, groups: Groups, world: World
) -> None:
    """Tries the plans on copies of the records, to see what this rank will hold."""
    shards = [replace(weight, summed_over=[]) for weight in blueprint.weights]
    plans.shard(shards, groups)
    cut = {shard.installed: shard.name for shard in shards if shard.held and shard.region != Region.whole(shard.shape)}
    cut |= {old: cut[new] for old, (new, _) in blueprint.adoption.replaced.items() if new in cut}
    with world.together():
        check_cut_weights(optimizer, cut)
    if plans.zero.offload:
        _require_host_memory(sum(host_bytes(shard, blueprint.dtype) for shard in shards), world)


def _require_host_memory(size: int, world: World) -> None:
    mine = socket.gethostname(), size, host_memory()
    ranks = world.gather_objects(mine)
    for machine, _, present in ranks:
        if (needed := sum(size for its_machine, size, _ in ranks if its_machine == machine)) > present:
            raise LayoutError(
                f"offload needs {needed / 2**30:,.1f} GiB of host memory on {machine}, which has "
                f"{present / 2**30:,.1f} GiB. Offload less, use LeanAdamW or adapters, or use more machines."
            )


def _fuse_dense_layers(blueprint: Blueprint, parallel: Parallel, settings: Options) -> None:
    model, on_gpu = blueprint.model, parallel.world.device.type == "cuda"
    if on_gpu and traits.stock_model(model) is not None:
        for block in blueprint.blocks:
            avoid_cudnn_attention(block)
    if settings.compile:
        compile_dense_parts(model, blueprint.blocks)
    elif on_gpu:
        fuse_norms_on_gpu(model, blueprint.skeleton, parallel.kernels, blueprint.dtype)
        fuse_rope(model, parallel.kernels, blueprint.dtype)
    elif settings.schedule != "zero-bubble":
        # Zero-bubble asks for input and weight gradients in two backwards, and our function would compute both twice.
        tune_linear_layers(model)
        fuse_norms_on_cpu(model, blueprint.skeleton)


def _checkpoint_activations(blueprint: Blueprint, parallel: Parallel, settings: Options) -> None:
    device, layers = parallel.world.device, parallel.experts.layers
    if not (traits.take_over_recomputation(blueprint.model) or settings.recomputes):
        return
    if settings.recompute_keeps == "dense":
        for layer in layers:
            recompute_in_backward(layer.module, device)
            layer.backward_reads_output = False
        return
    link = parallel.storage.link
    offload = InputOffload(link) if link and "activations" in settings.offload else None
    for block in blueprint.blocks:
        recompute_in_backward(block, device, offload, keeps_attention=settings.recompute_keeps == "attention")
    unread = outputs_that_backward_never_reads(blueprint.skeleton) if layers else set()
    for path, layer in zip(find_experts(blueprint.skeleton), layers, strict=True):
        layer.backward_reads_output = path not in unread
