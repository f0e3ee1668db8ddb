"""What `parallelize` refuses, before it changes the model."""

import logging
import socket
import zlib
from dataclasses import replace

import torch

from sennit.core.groups import Groups
from sennit.core.layout import Layout
from sennit.core.memory import host_memory
from sennit.core.region import Region
from sennit.core.weights import Weight
from sennit.core.world import World
from sennit.engine.optimizer_checks import check_cut_weights, check_optimizer, check_reshaped_weights
from sennit.engine.refusals import check_parameters
from sennit.errors import LayoutError, ModelError, OptionError
from sennit.kernels.selection.choice import require_triton
from sennit.model.structure import check_model
from sennit.options import Options
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.plan import Plans
from sennit.parallel.zero.plan import host_bytes
from sennit.routing.balancing import Balancing

log = logging.getLogger("sennit")


def check_model_and_optimizer(
    blueprint: Blueprint, optimizer: torch.optim.Optimizer, layout: Layout, is_frozen: bool
) -> None:
    check_model(blueprint.model, blueprint.weights, layout.ranks, trains=not is_frozen)
    check_parameters(blueprint.weights)
    check_optimizer(optimizer, set(blueprint.adoption.given.parameters()))
    replaced = blueprint.adoption.replaced.items()
    names = {old: blueprint.by_tensor[new].name for old, (new, _) in replaced if old.shape != new.shape}
    check_reshaped_weights(optimizer, names)


def agree_on_job(world: World, settings: Options, weights: list[Weight]) -> int:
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


def check_device(world: World, settings: Options) -> None:
    if settings.kernels == "triton":
        with world.together():
            require_triton(world.device)
    if settings.rebalance_every and settings.ep == 1 and world.rank == 0:
        log.warning("rebalance_every has no effect: with ep=1 every rank has all experts.")


def check_shards(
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


def check_balance_weight(balancing: Balancing, settings: Options) -> None:
    if settings.balance_weight and not balancing.has_balance_term:
        raise OptionError(
            f"balance_weight={settings.balance_weight} weighs a balance term, and with balance={settings.balance!r} "
            "this model has none. Use balance='layer' for one, or leave balance_weight out."
        )
