"""The calls with which a DeepSpeed script starts."""

import argparse
import logging
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, DistributedSampler

from sennit.compat.deepspeed.config import Config, ConfigSource
from sennit.compat.deepspeed.engine import DeepSpeedEngine
from sennit.compat.deepspeed.moe.layer import Experts
from sennit.compat.deepspeed.optimizers import make_loss_scale, make_optimizer, make_scheduler
from sennit.compat.deepspeed.parameters import ScriptParameters
from sennit.core.weights import own_parameters
from sennit.core.world import World, start_process_group
from sennit.engine import parallelize
from sennit.errors import ModelError, OptionError
from sennit.model.patches import Patch, remove_patch
from sennit.model.structure import find_block_lists
from sennit.parallel.blueprint import LAID_OUT

log = logging.getLogger("sennit")


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    parser.add_argument("--deepspeed", action="store_true", help="Has no effect.")
    parser.add_argument("--deepspeed_config", help="A DeepSpeed config in JSON.")
    return parser


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts a process group unless there is one: from the arguments, from torchrun's environment, or of one rank."""
    if dist.is_initialized():
        return
    if init_method or rank >= 0 or "RANK" in os.environ:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
        start_process_group(dist_backend, init_method=init_method, timeout=timeout, world_size=world_size, rank=rank)
    elif int(os.environ.get("OMPI_COMM_WORLD_SIZE", os.environ.get("PMI_SIZE", 1))) > 1:
        raise OptionError("These ranks were started by MPI, and Sennit does not discover those. Start with torchrun.")
    else:
        start_process_group(dist_backend, timeout=timeout, world_size=1, rank=0, store=dist.HashStore())


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    config: ConfigSource | None = None,
    mesh_param: Any = None,
    config_params: ConfigSource | None = None,
) -> tuple[DeepSpeedEngine, Optimizer | None, DataLoader[Any] | None, Any]:
    """Returns `(engine, optimizer, loader, scheduler)`. An optimizer or scheduler given here wins over the config's."""
    if not isinstance(model, nn.Module):
        raise ModelError(f"The model is a {type(model).__name__}. Pass an nn.Module as model=.")
    if mpu is not None or mesh_param:
        raise OptionError("mpu and mesh_param are not supported. For tensor parallelism use sennit.parallelize.")
    sources = [each for each in (config, config_params, getattr(args, "deepspeed_config", None)) if each is not None]
    if len(sources) != 1:
        raise OptionError(f"initialize got {len(sources)} configs. Give either config= or args.deepspeed_config.")
    settings = Config.read(sources[0], World.expected_size())
    parameters = list(model.parameters() if model_parameters is None else model_parameters)
    if callable(optimizer):
        optimizer = optimizer(parameters)
    elif optimizer is None and settings["optimizer.type"] is not None:
        optimizer = make_optimizer(settings, parameters)
    if callable(lr_scheduler):
        lr_scheduler = lr_scheduler(optimizer)
    elif lr_scheduler is None and optimizer is not None and settings["scheduler.type"] is not None:
        lr_scheduler = make_scheduler(settings, optimizer)

    init_distributed(distributed_port=distributed_port)
    originals: dict[tuple[nn.Module, str], nn.Parameter] = {}
    for module in model.modules():
        originals |= {(module, name): each for name, each in own_parameters(module).items()}
        if isinstance(module, Experts) and not vars(model).get(LAID_OUT):
            # Undoes `set_deepspeed_parallelism`: the engine gives the layer its own dispatch.
            remove_patch(module.deepspeed_experts, Patch.SHARDING)
    stage = settings["zero_optimization.stage"]
    engine = parallelize(
        model,
        # Without an optimizer, the engine only runs the model.
        optimizer or torch.optim.SGD(parameters),
        # The script makes its own loss, and may read any weight for it. This one is never called.
        loss_fn=lambda output, _: output,
        zero=stage,
        # Weights come to the device block by block, so a model with no list of blocks keeps them there.
        offload=[kind for kind in settings.offload if kind != "weights" or find_block_lists(model)],
        precision=settings.precision,
        clip=settings["gradient_clipping"] or None,
    )
    if settings.precision == "fp16":
        engine.rank_state.use_loss_scale(make_loss_scale(settings))
    if settings.ignored and engine.rank == 0:
        log.warning(
            "These DeepSpeed settings do not change the result, and are ignored: %s.", ", ".join(settings.ignored)
        )
    loader = None
    if training_data is not None:
        loader = DataLoader(
            training_data,
            settings["train_micro_batch_size_per_gpu"],
            sampler=DistributedSampler(training_data, engine.data_ranks, engine.data_rank),
            collate_fn=collate_fn,
            drop_last=settings["dataloader_drop_last"],
        )
    seen = ScriptParameters(engine.rank_state, originals, stage)
    return DeepSpeedEngine(engine, settings, seen, optimizer, lr_scheduler), optimizer, loader, lr_scheduler
