"""The two forms that the experts' LoRA factors take in an adapter's file, and which one a family's loaders read.

The *stacked* form is peft's own: one A and one B for all experts of a layer, with gate and up as one matrix. The
*per-expert* form has an A and a B for each projection of each expert, such as `experts.3.gate_proj.lora_A.weight`.
Gate and up share their A in training, so the per-expert form holds that A twice. peft reads such a pair as one update
of twice the rank, which has the same value. `restacked` sees that the two are equal, and gives back what was trained.

Which form a server reads is a fact about that server's code, and no trial here can find it out. Hence the table.
"""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.model.lora.adapter import Adapter, unstacked
from sennit.model.lora.layers import factor_names

PREFIX = "base_model.model."
PER_EXPERT_FOLDER = "per-expert"
"""The subfolder for a per-expert copy of an adapter whose own file has to be stacked."""
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
STACKS = ("gate_up_proj", "down_proj")
GATE_UP_PATTERN = r".*\.gate_up_proj"
PLAIN_INITIALIZATIONS = ("true", "false", "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base model's weights as they are."""


@dataclass(frozen=True)
class Family:
    """How one family's experts are named in the per-expert form, and who cannot read that form."""

    projections: tuple[str, str, str] = PROJECTIONS
    block: str | None = None
    """The MoE block's name in the model's files, if transformers has another for it."""
    is_interleaved: bool = False
    """Whether the rows of gate and up alternate in the stack. Otherwise gate is the first half."""
    peft_doubles_rank: bool = True
    """Whether peft works out by itself that gate and up make an update of twice the rank."""
    peft_needs_stacks: bool = False
    vllm_needs_stacks: bool = False

    @property
    def needs_stacks(self) -> bool:
        return self.peft_needs_stacks or self.vllm_needs_stacks

    def key(self, path: str, expert: int, projection: str, factor: str) -> str:
        """`path` is that of the layer's experts in transformers, and `factor` is "A" or "B"."""
        *layer, block, experts = path.split(".")
        name = ".".join([*layer, self.block or block, experts])
        return f"{PREFIX}{name}.{expert}.{projection}.lora_{factor}.weight"


LIKE_QWEN = Family()
LIKE_MIXTRAL = Family(("w1", "w3", "w2"), block="block_sparse_moe", peft_doubles_rank=False)
# By the config's model_type, from the loaders of peft 0.22, vLLM 0.33 and SGLang 1.0.
FAMILIES = {
    "afmoe": LIKE_QWEN,
    "deepseek_v2": LIKE_QWEN,
    "deepseek_v3": LIKE_QWEN,
    "ernie4_5_moe": LIKE_QWEN,
    "exaone_moe": LIKE_QWEN,
    "glm4_moe": LIKE_QWEN,
    "glm4_moe_lite": LIKE_QWEN,
    "olmoe": LIKE_QWEN,
    "qwen2_moe": LIKE_QWEN,
    "qwen3_moe": LIKE_QWEN,
    "qwen3_next": LIKE_QWEN,
    "qwen3_5_moe_text": Family(peft_doubles_rank=False),
    "minimax_m2": LIKE_MIXTRAL,
    "mixtral": LIKE_MIXTRAL,
    "phimoe": LIKE_MIXTRAL,
    "granitemoe": Family(peft_needs_stacks=True),
    "granitemoeshared": Family(peft_needs_stacks=True),
    "gpt_oss": Family(is_interleaved=True, vllm_needs_stacks=True),
    "qwen3_5_moe": Family(vllm_needs_stacks=True),
    "qwen3_vl_moe": Family(vllm_needs_stacks=True),
}


def family_of(model: Any) -> Family | None:
    return FAMILIES.get(getattr(getattr(model, "config", None), "model_type", ""))


def adapted_experts(adapter: Adapter) -> list[str]:
    """The paths of the experts that have an update. Every other updated tensor is called `weight`."""
    return list(dict.fromkeys(name.rpartition(".")[0] for name in adapter.updates if not name.endswith(".weight")))


def adapts_whole_experts(adapter: Adapter) -> bool:
    """The servers take an expert's three projections together or not at all."""
    return all(f"{path}.{stack}" in adapter.updates for path in adapted_experts(adapter) for stack in STACKS)


def changes_the_base(config: Mapping[str, Any]) -> bool:
    return str(config.get("init_lora_weights", True)).lower() not in PLAIN_INITIALIZATIONS


@dataclass(frozen=True)
class AdapterFile:
    """What `adapter_config.json` and `adapter_model.safetensors` hold."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]


def files_of(adapter: Adapter, values: Mapping[str, Tensor], family: Family | None) -> dict[str, AdapterFile]:
    """By subfolder, where "" is the export itself. `values` are the saved tensors, under the engine's names."""
    config, values = _with_one_rank_and_scale(adapter, values)
    config = _with_listed_targets(adapter, config)
    if family is None or not adapted_experts(adapter) or not adapts_whole_experts(adapter):
        return {"": AdapterFile(config, _in_peft_form(adapter, values))}
    split = _per_expert(adapter, config, values, family)
    if family.needs_stacks:
        return {"": AdapterFile(config, _in_peft_form(adapter, values)), PER_EXPERT_FOLDER: split}
    return {"": split}


def _in_peft_form(adapter: Adapter, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    saved = adapter.in_peft_form(values, adapter.saved)
    return saved | {key: saved[original] for key, original in adapter.copies.items()}


def _with_one_rank_and_scale(
    adapter: Adapter, values: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """SGLang reads only `r` and `lora_alpha`. So smaller ranks are padded with zeros, and other scales go into B."""
    config = adapter.config
    values = dict(values)
    is_plain = not any(config.get(key) for key in ("use_rslora", "rank_pattern", "alpha_pattern"))
    # peft repeats an initialization such as PiSSA's when it loads, and needs the same rank and scale for that.
    if is_plain or changes_the_base(config) or not adapter.updates:
        return config, values
    rank = max(values[factor_names(name)[0]].shape[-2] for name in adapter.updates)
    scales = Counter(scale for scale, _ in adapter.updates.values() if scale)
    common = max(scales, key=scales.__getitem__, default=1.0)
    for name, (scale, _) in adapter.updates.items():
        a, b = factor_names(name)
        lacking = rank - values[a].shape[-2]
        values[a] = F.pad(values[a], (0, 0, 0, lacking))  # [..., rank, in]
        values[b] = F.pad(values[b] * (scale / common), (0, lacking))  # [..., out, rank]
    plain = {"r": rank, "lora_alpha": common * rank, "use_rslora": False, "rank_pattern": {}, "alpha_pattern": {}}
    return config | plain, values


def _with_listed_targets(adapter: Adapter, config: dict[str, Any]) -> dict[str, Any]:
    """SGLang takes a list of modules, and no regular expression."""
    if isinstance(config["target_modules"], list):
        return config
    parameters = tuple(f".{name}" for name in config.get("target_parameters") or ())
    linears = [name for name in adapter.updates if name.endswith(".weight") and not f".{name}".endswith(parameters)]
    return config | {"target_modules": [name.removesuffix(".weight") for name in linears]}


def _expert_targets(paths: list[str]) -> list[str]:
    """Whole paths, which no shared expert matches. SGLang refuses `w1` here, even if the tensors are called so."""
    return [f"{path}.{projection}" for path in paths for projection in PROJECTIONS]


def _per_expert(adapter: Adapter, config: dict[str, Any], values: Mapping[str, Tensor], family: Family) -> AdapterFile:
    paths = adapted_experts(adapter)
    others = dict(values)
    tensors = {}
    for path in paths:
        # A is [experts, rank, in] and B is [experts, out, rank], however the stack itself is stored.
        shared_a, gate_up_b = (others.pop(name) for name in factor_names(f"{path}.gate_up_proj"))
        down_a, down_b = (others.pop(name) for name in factor_names(f"{path}.down_proj"))
        gate_b, up_b = (gate_up_b[:, 0::2], gate_up_b[:, 1::2]) if family.is_interleaved else gate_up_b.chunk(2, dim=1)
        pairs = (shared_a, gate_b), (shared_a, up_b), (down_a, down_b)
        for projection, (a, b) in zip(family.projections, pairs, strict=True):
            for expert in range(len(a)):
                tensors[family.key(path, expert, projection, "A")] = a[expert]
                tensors[family.key(path, expert, projection, "B")] = b[expert]

    parameters = [name for name in config.get("target_parameters") or () if not name.endswith(STACKS)]
    config = config | {"target_modules": [*config["target_modules"], *_expert_targets(paths)]}
    if not family.peft_doubles_rank:
        parameters += [f"{path}.{stack}" for path in paths for stack in STACKS]
        config["rank_pattern"] = {GATE_UP_PATTERN: 2 * config["r"]}
        config["alpha_pattern"] = {GATE_UP_PATTERN: 2 * config["lora_alpha"]}
    return AdapterFile(config | {"target_parameters": parameters or None}, _in_peft_form(adapter, others) | tensors)


def has_expert_targets(config: Mapping[str, Any]) -> bool:
    """Whether the config names the experts as that of a per-expert export does."""
    targets = config.get("target_modules")
    return isinstance(targets, list) and any(re.search(r"\.\d+\..*\.experts\.gate_proj$", str(it)) for it in targets)


def restacked(file: AdapterFile, family: Family, experts: Mapping[str, int]) -> AdapterFile | None:
    """The stacked form of a per-expert export. `experts` has the number of experts at each path of the model.

    None if gate and up do not share their A, as in an adapter from another trainer, or if the file is not complete.
    """
    paths = [path for path in experts if f"{path}.gate_proj" in file.config["target_modules"]]
    tensors = dict(file.tensors)

    def take(path: str, projection: str, factor: str) -> Tensor:
        return torch.stack([tensors.pop(family.key(path, it, projection, factor)) for it in range(experts[path])])

    for path in paths:
        try:
            gate_a, up_a, down_a = (take(path, projection, "A") for projection in family.projections)
            gate_b, up_b, down_b = (take(path, projection, "B") for projection in family.projections)
            gate_up_b = torch.stack([gate_b, up_b], dim=2 if family.is_interleaved else 1).flatten(1, 2)
        except (KeyError, RuntimeError):
            return None
        if not torch.equal(gate_a, up_a):
            return None
        # peft wraps the experts once for each stack, and gate_up_proj's wrapper is the inner one.
        for wrapper, a, b in ((f"{path}.base_layer", gate_a, gate_up_b), (path, down_a, down_b)):
            tensors[f"{PREFIX}{wrapper}.lora_A.weight"] = unstacked(a, is_b=False)
            tensors[f"{PREFIX}{wrapper}.lora_B.weight"] = unstacked(b, is_b=True)

    added = set(_expert_targets(paths))
    stacks = [f"{path}.{stack}" for path in paths for stack in STACKS]
    config = file.config | {
        "target_modules": [name for name in file.config["target_modules"] if name not in added],
        "target_parameters": list(dict.fromkeys([*(file.config.get("target_parameters") or ()), *stacks])),
    }
    for key in ("rank_pattern", "alpha_pattern"):
        config[key] = {name: value for name, value in (file.config.get(key) or {}).items() if name != GATE_UP_PATTERN}
    return AdapterFile(config, tensors)
