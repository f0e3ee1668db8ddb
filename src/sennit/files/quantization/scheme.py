"""Decides which tensors of an export are quantized, under which names, and what its config says of that.

A quantized source decides all of this itself. For another model, FP8 takes the language model's linear layers and
experts, and the four-bit formats take only its routed experts, as the makers of MoE models do.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from sennit.core.weights import Weight
from sennit.errors import ModelError
from sennit.files.entries import Entry
from sennit.files.form import FileForm
from sennit.files.gather import Piece
from sennit.files.quantization.config import settings_of
from sennit.files.quantization.encoding import Encoding, Quantized
from sennit.files.quantization.reading import MX_BLOCK
from sennit.files.shards import Shapes, shapes_in_file
from sennit.files.source import Source
from sennit.kernels.dequantize.rounding import POWER_OF_TWO, Rounding
from sennit.model import traits
from sennit.model.lora.targets import EXPERT_MATRICES
from sennit.model.structure import find_blocks, find_experts, joined
from sennit.model.towers import modules_in_towers

SHIPPED_AS = {"fp8": "block FP8", "mxfp4": "MXFP4", "int4": "INT4"}
"""A source that is in the asked format already keeps its own names and blocks."""
FP8_BLOCK = 128
SMALLEST_FP8_BLOCK = 16


class Scheme(NamedTuple):
    form: FileForm
    settings: dict[str, Any]
    """The config's `quantization_config`."""
    encodings: dict[str, Encoding]
    """By the key that the plain tensor would have."""
    in_files: dict[str, Shapes]
    """By a weight's name, the plain tensors that it makes. There are none if it shares a tensor with others."""
    is_the_sources: bool = False
    activation_scales: Sequence[Entry] = ()

    @property
    def has_fp8_stacks(self) -> bool:
        keys = (key for shapes in self.in_files.values() for key, shape in shapes.items() if len(shape) == 3)
        return any(key in self.encodings and self.encodings[key].rounding.format == "fp8" for key in keys)

    def may_quantize(self, weight: Weight) -> bool:
        keys = self.in_files.get(weight.name)
        return keys is not None and (not keys or any(key in self.encodings for key in keys))


class _ForQuantizedExperts(FileForm):
    """Where the plain files stack the experts, loaders look for quantized ones under other names.

    They want them one by one if transformers knows such names, as for Qwen3.5. And they find no scale for a stack that
    is named like a linear layer's weight, as Granite's are.
    """

    def __init__(self, skeleton: Any, source: Source | None, weights: Sequence[Weight]) -> None:
        super().__init__(skeleton, source, weights)
        self._as_saved = FileForm(skeleton)
        self._one_by_one = set[Weight]()
        self._under_own_name = set[Weight]()
        stacks = set(_expert_matrices(skeleton))
        for weight in (weight for weight in weights if weight.name in stacks):
            pieces = [Piece(weight, torch.float32)]
            keys = list(shapes_in_file(self, pieces))
            if len(keys) == 1 and len(shapes_in_file(self._as_saved, pieces)) > 1:
                self._one_by_one.add(weight)
            elif len(keys) == 1 and keys[0].endswith(".weight"):
                self._under_own_name.add(weight)

    def tensors(self, values: Mapping[Weight, torch.Tensor]) -> dict[str, torch.Tensor]:
        others = dict(values)
        one_by_one = {weight: others.pop(weight) for weight in values if weight in self._one_by_one}
        renamed = {weight.name: others.pop(weight) for weight in values if weight in self._under_own_name}
        return super().tensors(others) | self._as_saved.tensors(one_by_one) | renamed


def choose_scheme(option: str, skeleton: Any, source: Source | None, weights: Sequence[Weight]) -> Scheme:
    """`option` is "source" or a format."""
    if not isinstance(skeleton, PreTrainedModel):
        raise ModelError("Only a transformers model can be quantized, since its config has to name the format.")
    shipped = source.quant_format if source else None
    is_as_shipped = option == "source" or (shipped is not None and shipped.name == SHIPPED_AS[option])
    form = (FileForm if is_as_shipped else _ForQuantizedExperts)(skeleton, source, weights)
    matrices = [weight for weight in weights if weight.is_parameter and len(weight.shape) >= 2]
    in_files = {weight.name: shapes_in_file(form, [Piece(weight, torch.float32)]) for weight in matrices}
    if is_as_shipped:
        return _as_shipped(form, in_files)
    return _block_fp8(form, in_files) if option == "fp8" else _four_bit_experts(option, form, in_files)


def _as_shipped(form: FileForm, in_files: dict[str, Shapes]) -> Scheme:
    source = form.source
    if source is None or source.quant_format is None:
        raise ModelError(
            "The model does not come from quantized files that are here, so it has no format of its own. "
            "Name one: 'fp8', 'int4' or 'mxfp4'."
        )
    encodings = {}
    for entry in source.entries:
        if isinstance(entry, Quantized):
            if entry.encoding is None:
                raise ModelError(
                    f"Sennit reads {source.quant_format.name}, and does not write it. Use 'fp8' or 'int4'."
                )
            encodings[entry.key] = entry.encoding
    return Scheme(form, settings_of(source.config), encodings, in_files, True, source.activation_scales)


def _block_fp8(form: FileForm, in_files: dict[str, Shapes]) -> Scheme:
    """Loaders want whole blocks. Servers fuse a module's projections, so all of those are quantized, or none."""
    experts = _expert_matrices(form.skeleton)
    by_module = _linears_by_module(form.skeleton)

    def common_divisor(names: Collection[str]) -> int:
        if not all(in_files.get(name) for name in names):
            return 1
        return math.gcd(
            FP8_BLOCK, *(size for name in names for shape in in_files[name].values() for size in shape[-2:])
        )

    block = common_divisor(experts) if experts else max(map(common_divisor, by_module), default=1)
    if block < SMALLEST_FP8_BLOCK:
        raise ModelError(
            f"Block FP8 needs matrices whose sizes are multiples of {SMALLEST_FP8_BLOCK}, and those of "
            f"{type(form.skeleton).__name__} are not. Use bf16."
        )
    chosen = [*experts, *(name for names in by_module if common_divisor(names) % block == 0 for name in names)]
    rounding = Rounding("fp8", (block, block), "float32")
    encodings = _encodings(chosen, in_files, lambda key: Encoding(rounding, key, "F8_E4M3", f"{key}_scale_inv", "F32"))
    settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [block, block],
        "modules_to_not_convert": _left_alone(form, in_files, chosen),
    }
    return Scheme(form, settings, encodings, in_files)


def _four_bit_experts(option: str, form: FileForm, in_files: dict[str, Shapes]) -> Scheme:
    kind = type(form.skeleton).__name__
    experts = _expert_matrices(form.skeleton)
    if not experts:
        raise ModelError(f"{option!r} is for routed experts, and {kind} has none. Use 'fp8'.")
    is_gpt_oss = option == "mxfp4" and form.skeleton.config.model_type == "gpt_oss"
    for name in experts:
        shapes = list(in_files[name].values())
        if not is_gpt_oss and not (shapes and all(len(shape) == 2 for shape in shapes)):
            raise ModelError(
                f"{option!r} needs files that hold the experts one by one, and those of {kind} stack them. Use 'fp8'."
            )
        if (inputs := shapes[0][-2 if is_gpt_oss else -1]) % MX_BLOCK:
            raise ModelError(f"{option!r} has blocks of {MX_BLOCK} inputs, and {name} has {inputs} inputs. Use 'fp8'.")
    left_alone = _left_alone(form, in_files, experts)
    if is_gpt_oss:
        settings: dict[str, Any] = {"quant_method": "mxfp4", "modules_to_not_convert": left_alone}
        return Scheme(form, settings, _encodings(experts, in_files, _as_gpt_oss), in_files)
    weights = {"num_bits": 4, "symmetric": True, "strategy": "group", "group_size": MX_BLOCK, "dynamic": False}
    weights |= {"type": "int"} if option == "int4" else {"type": "float", "scale_dtype": "torch.uint8"}
    settings = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized" if option == "int4" else "mxfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": left_alone,
    }
    return Scheme(form, settings, _encodings(experts, in_files, _as_int4 if option == "int4" else _as_mxfp4), in_files)


def _as_gpt_oss(key: str) -> Encoding:
    rounding = Rounding("mxfp4", (1, MX_BLOCK), POWER_OF_TWO, transposed=True)
    return Encoding(rounding, f"{key}_blocks", "U8", f"{key}_scales", "U8", has_block_dimension=True)


def _as_int4(key: str) -> Encoding:
    rounding = Rounding("int4", (1, MX_BLOCK), "bfloat16")
    return Encoding(rounding, f"{key}_packed", "I32", f"{key}_scale", "BF16", shape_key=f"{key}_shape")


def _as_mxfp4(key: str) -> Encoding:
    return Encoding(Rounding("mxfp4", (1, MX_BLOCK), POWER_OF_TWO), f"{key}_packed", "U8", f"{key}_scale", "U8")


def _encodings(
    names: Sequence[str], in_files: dict[str, Shapes], encoding_of: Callable[[str], Encoding]
) -> dict[str, Encoding]:
    return {key: encoding_of(key) for name in names for key in in_files[name]}


def _expert_matrices(model: nn.Module) -> list[str]:
    layers = find_experts(model).items()
    return [joined(path, name) for path, module in layers for name in EXPERT_MATRICES if hasattr(module, name)]


def _linears_by_module(model: nn.Module) -> list[list[str]]:
    """The weights of the linear layers in the language model's blocks, other than routers, by their parent module."""
    inside = {module for block in find_blocks(model) for module in block.modules()}
    inside -= modules_in_towers(model)
    inside -= {module for router, _ in traits.find_routers(model) for module in router.modules()}
    by_parent = defaultdict(list)
    for path, module in model.named_modules():
        if _is_plain_linear(module) and module in inside:
            by_parent[path.rpartition(".")[0]].append(f"{path}.weight")
    return list(by_parent.values())


def _is_plain_linear(module: nn.Module) -> bool:
    """A subclass may be a router, or a layer that no server quantizes."""
    return [kind for kind in type(module).__mro__ if not kind.__module__.startswith("sennit.")][:1] == [nn.Linear]


def _left_alone(form: FileForm, in_files: dict[str, Shapes], chosen: Collection[str]) -> list[str]:
    """The layers that are not quantized. transformers looks for the model's names, and servers for the files'."""
    names = [f"{path}.weight" for path, module in form.skeleton.named_modules() if isinstance(module, nn.Linear)]
    quantized = set(chosen)
    names = [name for name in names if name not in quantized]
    names += [key for name, keys in in_files.items() if name not in quantized for key in keys]
    names += [entry.key for entry in form.carried if len(entry.shape) >= 2]
    return sorted({name.removesuffix(".weight") for name in names if name.endswith(".weight")})
