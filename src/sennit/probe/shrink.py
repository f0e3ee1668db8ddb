"""Makes a config small, and keeps its structure: each kind of layer, and what a layout has to divide."""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from sennit.core.randomness import seeded
from sennit.errors import ModelError, OptionError
from sennit.model.building.from_config import build_model
from sennit.model.gpu_only_packages import keep_cpu_tensors_from_gpu_packages
from sennit.model.structure import is_stock_block
from sennit.probe.rule import attempt

PLAIN_EXPERTS: dict[str, Any] = {"experts_implementation": "eager"}
VOCABULARY = 131
HEAD_WIDTH = 16
HEADS = re.compile(
    r"(^|_)(attention|key_value|key|value|num|n|kv)_heads(_per_layer)?$|^n_head$|^(mamba_)?n_groups$|^o_groups$"
)
HEAD_WIDTHS = re.compile(r"head_dim$|d_head$|^rotary_dim$")
HIDDEN = re.compile(r"^(hidden_size|n_embd|d_model|dim)$")
WIDTHS = re.compile(
    r"intermediate_size$|_hidden_size$|rank$|d_state$|state_size$|^n_inner$|latent_size$|^hidden_size_per|^ffn_dim$"
    r"|^projector_(in|out)put_dim$|^vision_output_dim$"
)
EXPERTS = re.compile(r"^(moe_)?num_(local_)?experts$|^n_routed_experts$")
CHOICES = re.compile(r"experts_per_tok(en)?$|^moe_(top)?k$|^top_k_experts$")
GROUPS = re.compile(r"^(n_group|num_expert_group)$")
LAYERS = re.compile(r"^(num_hidden_layers|num_layers|n_layers?)$")
LIMITS = {
    re.compile(r"^(unpadded_)?vocab_size(_per_layer_input)?$|^ngram_vocab_size_base$"): VOCABULARY,
    re.compile(r"^sliding_window(_size)?$|^zero_expert_num$|^split_ngram_parts$"): 4,
    re.compile(r"^(mamba_)?chunk_size$|^block_size$"): 8,
    re.compile(r"^topk_group$|^depth$"): 1,
}


def shrink(config: Any, *, ep: int = 1, tp: int = 1, layers: int = 1, trust_remote_code: bool = False) -> Any:
    """The degrees are the layout's, and `layers` is the least number that it needs."""
    values = config.to_dict()
    text = values.get("text_config") or values
    hidden = text.get("hidden_size")
    _narrow(text, ep, tp)
    for name in config.sub_configs:
        # A tower for images or sound does not run on text. It only has to be there.
        if values.get(name) and values[name] is not text:
            tower = values[name]
            outputs = [key for key, value in tower.items() if value == hidden and re.search("out|proj|text", key)]
            for level in (
                tower,
                *(inner for inner in tower.values() if isinstance(inner, dict) and "model_type" in inner),
            ):
                _narrow(level, ep, tp)
                _keep_layers(level, 1)
            tower.update(dict.fromkeys(outputs, text.get("hidden_size")))

    def build(layers: int | None) -> tuple[Any, set[str]]:
        shorter = copy.deepcopy(values)
        if layers is not None:
            _keep_layers(shorter if text is values else shorter["text_config"], layers)
        small = type(config).from_dict(shorter)
        return small, _kinds_of_layers(build_model(copy.deepcopy(small), trust_remote_code, {}), small)

    all_layers = attempt(build, None)
    if not all_layers:
        raise ModelError(
            f"Cannot make a small {type(config).__name__} ({all_layers.error}). Verify it with --full."
        ) from all_layers.error
    narrow, kinds = all_layers.evidence
    for count in range(max(2, layers), narrow.get_text_config().num_hidden_layers):
        # Some families cannot be built with so few layers, and others would lose a kind of layer.
        if shorter := attempt(build, count):
            small, its_kinds = shorter.evidence
            if its_kinds >= kinds:
                return small
    return narrow


def with_first_layers(config: Any, layers: int) -> Any:
    """The same config at its full width, with fewer layers."""
    if layers > (most := config.get_text_config().num_hidden_layers):
        raise OptionError(f"layers={layers} is more than the model has. Use {most} or fewer.")
    values = config.to_dict()
    _keep_layers(values.get("text_config") or values, layers)
    shorter = attempt(type(config).from_dict, values)
    if not shorter:
        raise OptionError(f"The config refuses layers={layers} ({' '.join(str(shorter.error).split())}). Use more.")
    return shorter.evidence


def seeded_model(config: Any, trust_remote_code: bool = False) -> nn.Module:
    with seeded(0, torch.device("cpu")), torch.no_grad():
        model = build_model(copy.deepcopy(config), trust_remote_code, PLAIN_EXPERTS, "cpu")
        keep_cpu_tensors_from_gpu_packages(model)
        # Biases that start at zero, and norms that start at one, hide mistakes.
        for tensor in model.state_dict().values():
            if tensor.is_floating_point() and tensor.numel() and (tensor == tensor.flatten()[0]).all():
                tensor.add_(torch.randn_like(tensor) * 0.1)
    return model.train()


def _settings(values: dict[str, Any], pattern: re.Pattern[str]) -> Iterator[tuple[Any, Any]]:
    """Where each positive number with such a name is: in the config, in a list, or in one layer's own settings."""
    for table in (values, *(values.get("per_layer_config") or {}).values()):
        for name in filter(pattern.search, table):
            holder: Any
            keys: Any
            holder, keys = (table[name], range(len(table[name]))) if isinstance(table[name], list) else (table, [name])
            yield from ((holder, key) for key in keys if type(holder[key]) is int and holder[key] > 0)


def _divide(values: dict[str, Any], pattern: re.Pattern[str], keep: int, *others: int) -> int:
    """Divides all such numbers by one factor, so that their ratios hold. What they share with `keep` stays."""
    found = [(holder, key) for holder, key in _settings(values, pattern) if holder[key] > 1]
    common = math.gcd(*(holder[key] for holder, key in found), *others) or 1
    factor = common // math.gcd(common, keep)
    for holder, key in found:
        holder[key] //= factor
    return factor


def _narrow(values: dict[str, Any], ep: int, tp: int) -> None:
    unit = max(tp, 2)
    heads_name = next((name for name in ("num_attention_heads", "n_head", "num_heads") if values.get(name)), None)
    before = dict(values)
    hidden = [holder[key] for holder, key in _settings(values, HIDDEN)]
    implied = [size // values[heads_name] for size in hidden if heads_name and not values.get("head_dim")]
    narrowing = _divide(values, HEAD_WIDTHS, HEAD_WIDTH, *implied)
    # Head counts that `tp` does not divide stay as they are, so that the small model is refused if the real one is.
    counts = math.gcd(*(holder[key] for holder, key in _settings(values, HEADS) if holder[key] > 1))
    factor = _divide(values, HEADS, counts if counts % tp else unit) * narrowing
    step = math.lcm(8, 2 * values[heads_name]) if heads_name else 8
    for holder, key in _settings(values, HIDDEN):
        # Where the heads have a width of their own, and no Mamba layer expands it, the hidden size is free.
        is_free = values.get("head_dim") and not any("expand" in name for name in values)
        holder[key] = -(-min(holder[key] // factor, 32 if is_free else holder[key]) // step) * step
    for holder, key in _settings(values, re.compile("_in(put)?_(dim|size)$")):
        holder[key] = values["hidden_size"] if holder[key] == before.get("hidden_size") else holder[key]
    for holder, key in _settings(values, WIDTHS):
        holder[key] = min(holder[key], 8 * unit + holder[key] % unit)
    for pattern, limit in (*LIMITS.items(), (CHOICES, 2), (GROUPS, 2)):
        for holder, key in _settings(values, pattern):
            holder[key] = min(holder[key], limit)
    groups = max((holder[key] for holder, key in _settings(values, GROUPS)), default=1)
    for holder, key in _settings(values, EXPERTS):
        sizes = range(max(8, ep), holder[key])
        holder[key] = next((n for n in sizes if n % groups == 0 and n % ep == holder[key] % ep), holder[key])
    # Special tokens take the last ids, so that they stay apart from each other and from a sample's.
    for place, (holder, key) in enumerate(_settings(values, re.compile(r"token_(id|index)$"))):
        holder[key] = min(holder[key], VOCABULARY - 1 - place)
    if sections := (values.get("rope_parameters") or {}).get("mrope_section"):
        # Ernie pairs its first two sections, so there the last takes what is left.
        rest = -1 if sections[0] == sections[1] else 0
        total = sum(sections) // narrowing
        sections[:] = [size // narrowing for size in sections]
        sections[rest] += total - sum(sections)


def _keep_layers(values: dict[str, Any], layers: int) -> None:
    before = max((holder[key] for holder, key in _settings(values, LAYERS)), default=0)
    for name, value in values.items():
        if isinstance(value, list) and len(value) == before:
            values[name] = value[:layers]
        elif isinstance(value, list) and re.search("_(layers|layer_ids)$", name):
            values[name] = [index for index in value if index < layers]
        elif name == "per_layer_config" and value:
            values[name] = {index: own for index, own in value.items() if int(index) < layers}
    for holder, key in _settings(values, LAYERS):
        holder[key] = min(holder[key], layers)


def _kinds_of_layers(model: nn.Module, config: Any) -> set[str]:
    text = config.get_text_config()
    named = {
        f"{name}={kind}"
        for name, kinds in text.to_dict().items()
        if isinstance(kinds, list) and len(kinds) == getattr(text, "num_hidden_layers", None)
        for kind in kinds
        if isinstance(kind, str)
    }
    blocks = filter(is_stock_block, model.modules())
    return named | {repr([(name, weight.shape) for name, weight in block.named_parameters()]) for block in blocks}
