"""Finds how `qat` must round each weight, for a pass to see what the export will hold.

An export rounds the tensors of the files, and a pass sees the model's weights. The two may be stacked, joined or
transposed differently, so blocks of one are not always blocks of the other. A trial on random values shows how they lie.
"""

import re
from dataclasses import replace

import torch

from sennit.core.weights import Weight
from sennit.errors import LayoutError, ModelError
from sennit.files.quantization.scheme import Scheme, choose_scheme
from sennit.kernels.dequantize.rounding import FakeQuant, Rounding
from sennit.model.building.origin import opened_from
from sennit.model.lora.layers import factor_names
from sennit.options import Options
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.tensor.plan import TensorPlan


def plan_qat(blueprint: Blueprint, options: Options) -> None:
    """Edits only the weights' records."""
    if options.qat is None:
        return
    updated = blueprint.adapter.updates if blueprint.adapter else {}
    factors = {factor for name in updated for factor in factor_names(name)}
    weights = [weight for weight in blueprint.weights if weight.name not in factors]
    scheme = choose_scheme(options.qat, blueprint.skeleton, opened_from(blueprint.skeleton), weights)
    in_blocks = {module for block in blueprint.blocks for module in block.modules()}
    by_kind: dict[tuple[str, torch.Size], Rounding] = {}
    for weight in filter(scheme.may_quantize, weights):
        is_requantized = weight.quant_format is not None and options.quantize is not None
        if scheme.is_the_sources and not (weight.trainable or weight.name in updated or is_requantized):
            continue
        module = weight.slots[0][0]
        if len(weight.slots) > 1 or module not in in_blocks:
            raise ModelError(f"qat rounds only the weights of one block, and {weight.name} is not. Freeze it.")
        if weight.name in updated and vars(module).get("lora_dropout"):
            raise ModelError(
                "qat merges each adapter with its weight, which leaves no place for LoRA's dropout. Use 0."
            )
        kind = re.sub(r"\d+", "*", weight.name), weight.shape
        if kind not in by_kind:
            by_kind[kind] = _rounding_of(weight, scheme)
        dtype = torch.float32 if weight.keep_in_fp32 else blueprint.dtype
        weight.fake_quant = FakeQuant(options.qat, by_kind[kind], str(dtype).removeprefix("torch."))


def _rounding_of(weight: Weight, scheme: Scheme) -> Rounding:
    form = scheme.form
    keys = scheme.in_files[weight.name]
    if keys and all(key in scheme.encodings for key in keys):
        in_file = scheme.encodings[next(iter(keys))].rounding
        empty = torch.empty(weight.shape, device="meta")
        if all(tensor is empty for tensor in form.tensors({weight: empty}).values()):
            return in_file
        one_expert = (1, *weight.shape[1:]) if len(weight.shape) == 3 else weight.shape
        values = torch.randn(one_expert, generator=torch.Generator().manual_seed(0))
        expected = {key: scheme.encodings[key].rounding(it) for key, it in form.tensors({weight: values}).items()}
        for transposed in (False, True):
            for parts in (1, 2):
                candidate = replace(in_file, transposed=transposed, parts=parts)
                if weight.shape[-1 if transposed else -2] % parts == 0:
                    got = form.tensors({weight: candidate(values)})
                    if all(torch.equal(got[key], rounded) for key, rounded in expected.items()):
                        return candidate
    raise ModelError(
        f"qat cannot round {weight.name} as an export would, because the model's files arrange it in other blocks. "
        "Leave out qat, and round afterwards with `sennit export`."
    )


def require_whole_blocks(blueprint: Blueprint, plan: TensorPlan, tp: int) -> None:
    """A block's scale follows from all of its values, so one rank must have them all."""
    for weight in blueprint.weights:
        if weight.fake_quant is None or weight.name not in plan.splits.slices:
            continue
        rounding = weight.fake_quant.rounding
        dim, partition = plan.splits.slices[weight.name]
        cuts_outputs = (dim == 0) != rounding.transposed
        block = rounding.block[0 if cuts_outputs else 1]
        runs = [run for rank in range(tp) for run in partition.runs(rank, tp)]
        cuts_each_part = not cuts_outputs or rounding.parts in (1, len(partition.segments))
        if not cuts_each_part or any(run.start % block or run.stop % block for run in runs):
            raise LayoutError(
                f"tp={tp} would cut {weight.name} inside the blocks of {block} that qat rounds together. "
                "Use a smaller tp."
            )
