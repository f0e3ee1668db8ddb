"""Carries the plans out on this rank: patches the model's modules, and allocates its share of the weights."""

from functools import partial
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
from sennit.model.blueprint import Blueprint
from sennit.model.patches import Forward, Patch, replace_forward, wrap_forward
from sennit.model.towers import modules_in_towers
from sennit.options import Options
from sennit.parallel.context.apply import ContextParallel
from sennit.parallel.expert.apply import ExpertParallel
from sennit.parallel.pipeline.apply import PipelineParallel
from sennit.parallel.pipeline.schedule import Scheduler
from sennit.parallel.pipeline.stage import placeholder
from sennit.parallel.plan import Plans
from sennit.parallel.tensor.apply import TensorParallel
from sennit.parallel.tensor.tables import find_ends
from sennit.parallel.zero.apply import HeadGate, Root, Storage
from sennit.parallel.zero.lookup import look_up
from sennit.parallel.zero.plan import master_dtype
from sennit.parallel.zero.stores import LocalStore


class Parallel:
    def __init__(self, plans: Plans, blueprint: Blueprint, options: Options, world: World) -> None:
        """A collective. Afterwards the weights have memory, but no values yet."""
        model, weights, blocks = blueprint.model, blueprint.weights, blueprint.blocks
        self.world, self.groups = world, Groups(Layout.of(world.size, options), world.rank, world)
        plans.shard(weights, self.groups)
        self.kernels = KernelTable()
        self.experts = ExpertParallel(plans.experts, blueprint, self.groups, self.kernels)
        self.context = ContextParallel(plans.context, model, self.groups.along("cp"))
        self.tensor = TensorParallel(plans.tensor, blueprint, self.groups, world, self.kernels)
        for weight in (weight for weight in weights if not weight.held):
            # Code before a stage's first block still runs, so the weights that it may read keep their shapes.
            is_read = plans.pipeline is not None and not plans.pipeline.is_in_blocks(weight)
            dtype = weight.type_in_pass(blueprint.dtype, master_dtype(weight, blueprint.dtype))
            like = torch.empty(weight.region.shape if is_read else 0, dtype=dtype, device="meta")
            values = placeholder(like, world.device)
            weight.install(nn.Parameter(values, requires_grad=False) if weight.is_parameter else values)

        if plans.pipeline:
            blocks = plans.pipeline.running_on(self.groups.layout.stage(world.rank), model, blocks)
        # A model of one's own may skip a block on some ranks, and FSDP's collectives for that block would then hang.
        # So below ZeRO 2, where it costs little memory, such a model is a single FSDP unit.
        dense_units = blocks if plans.zero.reduces_every_backward or traits.inner_stock_models(model) else []
        # A tower runs only on the ranks that have an image, so it belongs to the root, which every pass gathers.
        in_towers = modules_in_towers(model)
        dense_units = [block for block in dense_units if block not in in_towers]
        _backward_as_with_images(model, [weight for weight in weights if weight.trainable], in_towers)
        self.root = Root(model)
        self.root.gates = nn.ModuleList(HeadGate(model.get_submodule(path)) for path in plans.zero.early_heads)
        dense_units = [*dense_units, *self.root.gates]
        for weight in (weight for weight in weights if weight.name.removesuffix(".weight") in plans.zero.looked_up):
            if weight.region.shape != weight.shape:
                replace_forward(
                    embedding := weight.slots[0][0],
                    Patch.SHARDING,
                    partial(look_up, embedding, self.groups.along("dp_cp")),
                )
        units = [*self.experts.units, *((unit, self.groups.along("dp_cp")) for unit in (*dense_units, self.root))]
        self.storage = Storage(weights, units, blocks, world, plans.zero)
        for store in self.storage.trainable:
            if isinstance(store, LocalStore) and not store.weight.is_on_host:
                store.main_grad = self.experts.attach_main_grad(store.weight)
        for module in model.modules():
            for name in unsaved_buffers(module) & own_buffers(module).keys():
                setattr(module, name, getattr(module, name).to(world.device))

        self.pipeline = None
        if plans.pipeline:
            scheduler = Scheduler(options.schedule, self.groups.along("pp"), world.device, self.experts.main_grads)
            self.pipeline = PipelineParallel(plans.pipeline, blueprint, scheduler, world)


def _backward_as_with_images(model: nn.Module, trainable: list[Weight], in_towers: set[nn.Module]) -> None:
    """Backward goes through every layer to a tower that learns. Ranks with only text must join its collectives."""
    learning = {module for weight in trainable for module, _ in weight.slots}

    def forward(own_forward: Forward, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        # A copy, since the model may write the images into it in place.
        return own_forward(*args, **kwargs).detach().requires_grad_().clone()

    for embedding in set(find_ends(model, "get_input_embeddings")) - in_towers if learning & in_towers else ():
        if learning.isdisjoint(embedding.modules()):
            wrap_forward(embedding, Patch.CALLER, lambda own_forward: partial(forward, own_forward))
