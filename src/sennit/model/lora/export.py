"""What an adapter's files must hold beside the factors, for peft to load the model that was trained."""

import json
import os
import re
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from sennit.model.building.origin import find_origins, loaded_from_adapter
from sennit.model.structure import find_experts

AS_EXPERTS_WERE_NAMED = re.compile(r"\.(gate|(gate|up|down)_proj|w[123])$")


def exported_config(config: Any, model: Any, linears: Collection[str]) -> dict[str, Any]:
    """`linears` are the paths of the adapted linear layers."""
    settings = json.loads(json.dumps(config.to_dict(), default=sorted))
    kind = type(model)
    is_stock = isinstance(model, PreTrainedModel) and kind.__module__.startswith("transformers.")
    is_other_class = is_stock and MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model.config.model_type) != kind.__name__
    # For the task, peft would build a multimodal model's text part alone, whose layers have other names, or nothing.
    if settings["task_type"] is None or (settings["task_type"] == "CAUSAL_LM" and is_other_class):
        settings["task_type"] = None
        settings["auto_mapping"] = {"base_model_class": kind.__name__, "parent_library": kind.__module__}
    # peft shortens long lists, and when it loads one, takes a bare `up_proj` to mean the routed experts too.
    if find_experts(model) and any(map(AS_EXPERTS_WERE_NAMED.search, linears)):
        settings["target_modules"] = sorted(linears)
    if (base := settings["base_model_name_or_path"]) and os.path.isdir(base):
        settings["base_model_name_or_path"] = os.path.abspath(base)
    origin, _ = find_origins(model).get(model, (None, ""))
    return settings | {"inference_mode": True, "revision": (origin and origin.commit) or settings["revision"]}


def unlike_the_base(model: Any) -> set[Tensor]:
    """What the base model's files cannot give back, even if it is frozen."""
    found = {getattr(module, name) for module in model.modules() for name in loaded_from_adapter(module)}
    return found | set(token_tables(model) if _has_other_vocabulary(model) else ())


def token_tables(model: Any) -> list[nn.Parameter]:
    """The parameters that have a row for each token."""
    rows = model.get_input_embeddings().weight.shape[0]
    head = model.get_output_embeddings()
    tables = [each for each in model.modules() if each is head or getattr(each, "num_embeddings", None) == rows]
    return [each for table in tables for name, each in table.named_parameters() if "lora_" not in name]


def _has_other_vocabulary(model: Any) -> bool:
    if not isinstance(model, PreTrainedModel) or not model.name_or_path:
        return False
    if origin := vars(model).get("_sennit_origin"):
        return bool(origin.shapes_in_source)
    try:
        shipped, _ = PreTrainedConfig.get_config_dict(model.name_or_path, local_files_only=True)
    except OSError:
        return False
    size = (shipped.get("text_config") or shipped).get("vocab_size")
    return size not in (None, getattr(model.config.get_text_config(), "vocab_size", size))
