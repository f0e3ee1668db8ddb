"""Carries the plans out on this rank: patches the model's modules, and allocates its share of the weights."""

from typing import Any

import torch
from torch import nn

from sennit.core.groups import Groups
from sennit.core.layout import Layout
from sennit.core.torch_private import unsaved_buffers
from sennit.core.weights import Weight, own_buffers
from sennit.core.world import World
from sennit.kernels.table import KernelTable
from sennit.model import traits
from sennit.model.documents.documents import WHOLE_ROWS
from sennit.model.patches import Forward, Patch, around_forward
from sennit.model.towers import modules_in_towers
from sennit.options import Options
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.context.apply import ContextParallel
from sennit.parallel.expert.apply import ExpertParallel
from sennit.parallel.pipeline.apply import PipelineParallel
from sennit.parallel.pipeline.schedule import Scheduler
from sennit.parallel.pipeline.stage import placeholder
from sennit.parallel.plan import Plans
from sennit.parallel.tensor.apply import TensorParallel
from sennit.parallel.tensor.tables import find_ends
from sennit.parallel.zero.apply import HeadGate, Root, Storage
from sennit.parallel.zero.cpu.lookup import shard_lookups
from sennit.parallel.zero.plan import master_dtype
from sennit.parallel.zero.stores import LocalStore


class Parallel:
    def __init__(self, plans: Plans, blueprint: Blueprint, options: Options, world: World) -> None:
        """A collective. Afterwards the weights have memory, but no values yet."""
        self.world = world
        self.groups = Groups(Layout.of(world.size, options), world.rank, world)
        plans.shard(blueprint.weights, self.groups)
        self.kernels = KernelTable()
        self.experts = ExpertParallel(plans.experts, blueprint, self.groups, self.kernels, world.device)
        self.context = ContextParallel(self.groups.along("cp")) if options.cp > 1 else WHOLE_ROWS
        self.tensor = TensorParallel(plans.tensor, blueprint, self.groups, world)
        _install_placeholders(plans, blueprint, world.device)
        _backward_as_with_images(blueprint.model, blueprint.weights)

        self.root = Root(blueprint.model)
        self.storage = self._allocate(plans, blueprint)
        for store in self.storage.trainable:
            if isinstance(store, LocalStore) and not store.weight.is_on_host:
                store.main_grad = self.experts.attach_main_grad(store.weight)
        for module in blueprint.model.modules():
            for name in unsaved_buffers(module) & own_buffers(module).keys():
                setattr(module, name, getattr(module, name).to(world.device))

        self.pipeline = None
        if plans.pipeline:
            scheduler = Scheduler(options.schedule, self.groups.along("pp"), world.device, self.experts.main_grads)
            self.pipeline = PipelineParallel(plans.pipeline, blueprint, scheduler, world)

    def _allocate(self, plans: Plans, blueprint: Blueprint) -> Storage:
        model = blueprint.model
        replicas = self.groups.along("dp_cp")
        blocks = blueprint.blocks
        if plans.pipeline:
            blocks = plans.pipeline.running_on(self.groups.layout.stage(self.world.rank), model, blocks)
        # A model of one's own may skip a block on some ranks, and FSDP's collectives for that block would then hang.
        # So below ZeRO 2, where it costs little memory, such a model is a single FSDP unit.
        dense_units = []
        if plans.zero.reduces_every_backward or traits.inner_stock_models(model):
            # A tower runs only on the ranks that have an image, so it belongs to the root, which every pass gathers.
            in_towers = modules_in_towers(model)
            dense_units = [block for block in blocks if block not in in_towers]
        self.root.gates = nn.ModuleList(HeadGate(model.get_submodule(path)) for path in plans.zero.early_heads)
        shard_lookups(blueprint.weights, plans.zero.looked_up, replicas)
        units = list(self.experts.units)
        for unit in (*dense_units, *self.root.gates, self.root):
            units.append((unit, replicas))
        return Storage(blueprint.weights, units, blocks, self.world, plans.zero)


def _install_placeholders(plans: Plans, blueprint: Blueprint, device: torch.device) -> None:
    """For the weights of which this rank holds nothing."""
    for weight in blueprint.weights:
        if weight.held:
            continue
        # Code before a stage's first block still runs, so the weights that it may read keep their shapes.
        is_read = plans.pipeline is not None and not plans.pipeline.is_in_blocks(weight)
        dtype = weight.type_in_pass(blueprint.dtype, master_dtype(weight, blueprint.dtype))
        values = placeholder(torch.empty(weight.region.shape if is_read else 0, dtype=dtype, device="meta"), device)
        weight.install(nn.Parameter(values, requires_grad=False) if weight.is_parameter else values)


def _backward_as_with_images(model: nn.Module, weights: list[Weight]) -> None:
    """Backward goes through every layer to a tower that learns. Ranks with only text must join its collectives."""
    in_towers = modules_in_towers(model)
    learning = {module for weight in weights if weight.trainable for module, _ in weight.slots}
    if learning.isdisjoint(in_towers):
        return

    def forward(own_forward: Forward, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        # A copy, since the model may write the images into it in place.
        return own_forward(*args, **kwargs).detach().requires_grad_().clone()

    for embedding in set(find_ends(model, "get_input_embeddings")) - in_towers:
        if learning.isdisjoint(embedding.modules()):
            around_forward(embedding, Patch.CALLER, forward)
