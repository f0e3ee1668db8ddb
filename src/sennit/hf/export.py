"""Writes a model as safetensors files that `from_pretrained` loads, one layer at a time."""

import json
import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedModel

from sennit.checkpoint.gather import whole_dtype
from sennit.checkpoint.state import newest_state
from sennit.checkpoint.tensors import Part, PartReader
from sennit.errors import OptionError
from sennit.hf.adapters import Adapter, Fetch
from sennit.hf.opening import build_model, read_config
from sennit.hf.writers import AdapterWriter, ModelWriter
from sennit.region import Region
from sennit.weights import Weight
from sennit.world import Group, World
from sennit.zero.storage import DTYPES

WEIGHT = "weights/{}"
"""A weight's key in a checkpoint."""


class Contents(NamedTuple):
    skeleton: Any
    """The unmodified model without values."""
    weights: Sequence[Weight]
    fetch: Fetch
    adapter: Adapter | None = None


def export_model(
    contents: Contents,
    world: World,
    folder: Path,
    dtype: torch.dtype | str | None,
    overwrite: bool,
    merge: bool = False,
) -> None:
    """Rank 0 writes. A model with an adapter gives that alone, unless it is to be merged."""
    (skeleton, weights, fetch, adapter), dtype = contents, _export_dtype(dtype)
    if adapter and merge:
        weights, fetch = adapter.merging(weights, fetch)
        adapter = None
    layers: dict[str, list[Weight]] = {}
    for weight in (weight for weight in weights if adapter is None or weight.name in adapter.saved):
        numbered = re.match(r".*?(^|\.)\d+\.", weight.name)
        layers.setdefault(numbered[0] if numbered else weight.name.rpartition(".")[0], []).append(weight)
    writer = AdapterWriter(folder, dtype, adapter) if adapter else ModelWriter(folder, dtype, skeleton, len(layers))
    try:
        with world.together():
            if world.rank == 0:
                writer.start(overwrite)
        for layer in layers.values():
            wholes = fetch(layer)
            with world.together():
                if world.rank == 0:
                    writer.add(layer, wholes)
        with world.together():
            if world.rank == 0:
                writer.finish()
    finally:
        writer.discard()


def describe_model(skeleton: Any, weights: Sequence[Weight], adapter: Adapter | None) -> dict[str, Any]:
    """What a checkpoint has to hold for `export_checkpoint`."""
    records = [
        {
            "names": weight.names,
            "shape": list(weight.shape),
            "may_round": weight.is_parameter and not weight.keeps_digits,
        }
        for weight in weights
    ]
    description = {"weights": records, "adapter": adapter and asdict(adapter)}
    if not isinstance(skeleton, PreTrainedModel):
        return description
    config = json.loads(skeleton.config.to_json_string()) | {"architectures": [type(skeleton).__name__]}
    generation = json.loads(skeleton.generation_config.to_json_string()) if skeleton.can_generate() else None
    return description | {"config": config, "generation_config": generation}


def export_checkpoint(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    dtype: torch.dtype | str | None = None,
    *,
    overwrite: bool = False,
    merge: bool = False,
    trust_remote_code: bool = False,
) -> None:
    """Runs in one process, with one layer in memory at a time."""
    world = World(torch.device("cpu"), Group(), Group())
    path, state = newest_state(checkpoint, world)
    reader, weights = PartReader(path), []
    for record in state["model"]["weights"]:
        shape, stored = (
            torch.Size(record["shape"]),
            reader.stored.get(WEIGHT.format(record["names"][0]), torch.empty(0)),
        )
        weights.append(
            Weight(record["names"], [], shape, stored.dtype, record["may_round"], False, Region.whole(shape))
        )

    def fetch(layer: list[Weight]) -> list[torch.Tensor]:
        wholes = {WEIGHT.format(weight.name): torch.empty(weight.shape, dtype=whole_dtype(weight)) for weight in layer}
        reader.fill({key: Part.whole(whole) for key, whole in wholes.items()})
        return list(wholes.values())

    adapter = state["model"].get("adapter")
    contents = Contents(_rebuild(state["model"], trust_remote_code), weights, fetch, adapter and Adapter(**adapter))
    export_model(contents, world, Path(out), dtype, overwrite, merge)


def _rebuild(description: Mapping[str, Any], trust_remote_code: bool) -> Any:
    if "config" not in description:
        return None
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(description["config"]))
        skeleton = build_model(read_config(folder, trust_remote_code, {}), trust_remote_code, {})
    if description["generation_config"] is not None:
        skeleton.generation_config = transformers.GenerationConfig.from_dict(description["generation_config"])
    return skeleton


def _export_dtype(dtype: torch.dtype | str | None) -> torch.dtype:
    for name, known in DTYPES.items():
        if dtype in (name, known, str(known).removeprefix("torch."), None):
            return known
    raise OptionError(f"dtype={dtype!r} is not a choice. Use torch.float32, torch.bfloat16 or torch.float16.")
