"""The patches that change only speed and memory: fused kernels, torch.compile and activation checkpointing."""

from sennit.model import traits
from sennit.model.checkpointing.input_offload import InputOffload
from sennit.model.checkpointing.recompute import recompute_in_backward
from sennit.model.speed.attention import avoid_cudnn_attention
from sennit.model.speed.compiling import compile_dense_parts
from sennit.model.speed.cpu import fuse_norms_on_cpu, tune_linear_layers
from sennit.model.speed.norms import fuse_norm
from sennit.model.speed.rope import fuse_rope
from sennit.model.structure import find_experts
from sennit.options import Options
from sennit.parallel.apply import Parallel
from sennit.parallel.blueprint import Blueprint
from sennit.probe.experts import outputs_that_backward_never_reads
from sennit.probe.norms import find_plain_norms
from sennit.probe.rope import find_fusable_ropes


def fuse_dense_layers(blueprint: Blueprint, parallel: Parallel, options: Options) -> None:
    model = blueprint.model
    on_gpu = parallel.world.device.type == "cuda"
    if on_gpu and traits.stock_model(model) is not None:
        for block in blueprint.blocks:
            avoid_cudnn_attention(block)
    if options.compile:
        compile_dense_parts(model, blueprint.blocks)
    elif on_gpu:
        for norm in find_plain_norms(blueprint.skeleton):
            fuse_norm(model, norm, parallel.kernels, blueprint.dtype)
        for layer, forms in find_fusable_ropes(model, blueprint.dtype):
            fuse_rope(layer, forms, parallel.kernels)
    elif options.schedule != "zero-bubble":
        # Zero-bubble asks for input and weight gradients in two backwards, and our function would compute both twice.
        tune_linear_layers(model)
        fuse_norms_on_cpu(model, find_plain_norms(blueprint.skeleton))


def checkpoint_activations(blueprint: Blueprint, parallel: Parallel, options: Options) -> None:
    if not (traits.take_over_recomputation(blueprint.model) or options.recomputes):
        return
    device = parallel.world.device
    layers = parallel.experts.layers
    if options.recompute_keeps == "dense":
        for layer in layers:
            recompute_in_backward(layer.module, device)
            layer.backward_reads_output = False
        return
    link = parallel.storage.link
    offload = InputOffload(link) if link and "activations" in options.offload else None
    for block in blueprint.blocks:
        recompute_in_backward(block, device, offload, keeps_attention=options.recompute_keeps == "attention")
    if layers and (unread := outputs_that_backward_never_reads(blueprint.skeleton)):
        for path, layer in zip(find_experts(blueprint.skeleton), layers, strict=True):
            layer.backward_reads_output = path not in unread.evidence
