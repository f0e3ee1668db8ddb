"""Writes a model as safetensors files that `from_pretrained` loads, one layer at a time."""

import copy
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from sennit.checkpoint.gather import whole_dtype
from sennit.checkpoint.state import newest_state
from sennit.checkpoint.tensors import Part, PartReader
from sennit.errors import OptionError, StorageError
from sennit.hf.files import INDEX, SINGLE
from sennit.hf.opening import build_model, read_config
from sennit.region import Region
from sennit.weights import Weight
from sennit.world import Group, World
from sennit.zero.storage import DTYPES

WEIGHT = "weights/{}"
"""A weight's key in a checkpoint."""
WEIGHT_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")


def export_model(
    skeleton: Any,
    weights: Sequence[Weight],
    fetch: Callable[[list[Weight]], list[torch.Tensor]],
    world: World,
    folder: Path,
    dtype: torch.dtype | str | None,
    overwrite: bool,
) -> None:
    """`skeleton` is the unmodified model without values. Rank 0 writes the whole tensors that `fetch` gives it."""
    dtype = _export_dtype(dtype)
    layers: dict[str, list[Weight]] = {}
    for weight in weights:
        numbered = re.match(r".*?(^|\.)\d+\.", weight.name)
        layers.setdefault(numbered[0] if numbered else weight.name.rpartition(".")[0], []).append(weight)
    writer = _Writer(skeleton, folder, dtype, len(layers))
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


def describe_model(skeleton: Any, weights: Sequence[Weight]) -> dict[str, Any]:
    """What a checkpoint has to hold for `export_checkpoint`."""
    records = [
        {
            "names": weight.names,
            "shape": list(weight.shape),
            "may_round": weight.is_parameter and not weight.keeps_digits,
        }
        for weight in weights
    ]
    if not isinstance(skeleton, PreTrainedModel):
        return {"weights": records}
    config = json.loads(skeleton.config.to_json_string()) | {"architectures": [type(skeleton).__name__]}
    generation = json.loads(skeleton.generation_config.to_json_string()) if skeleton.can_generate() else None
    return {"weights": records, "config": config, "generation_config": generation}


def export_checkpoint(
    checkpoint: str | os.PathLike[str],
    out: str | os.PathLike[str],
    dtype: torch.dtype | str | None = None,
    *,
    overwrite: bool = False,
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

    export_model(_rebuild(state["model"], trust_remote_code), weights, fetch, world, Path(out), dtype, overwrite)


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


class _Writer:
    """Nothing in the folder changes until every file has been written."""

    def __init__(self, skeleton: Any, folder: Path, dtype: torch.dtype, shards: int) -> None:
        self._skeleton, self._folder, self._dtype = skeleton, folder, dtype
        self._names = (f"model-{number:05}-of-{shards:05}.safetensors" for number in range(1, shards + 1))
        self._index: dict[str, Any] = {"metadata": {"total_size": 0}, "weight_map": {}}
        self._draft: Path | None = None

    def start(self, overwrite: bool) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        self._earlier = [path for path in self._folder.iterdir() if WEIGHT_FILE.fullmatch(path.name)]
        if (self._earlier or (self._folder / "config.json").exists()) and not overwrite:
            raise StorageError(f"{self._folder} already holds a model. Export elsewhere, or pass overwrite=True.")
        self._draft = Path(tempfile.mkdtemp(prefix=".export-", dir=self._folder))

    def add(self, layer: list[Weight], wholes: list[torch.Tensor]) -> None:
        assert self._draft is not None
        is_stock = isinstance(self._skeleton, PreTrainedModel)
        tensors = {}
        for weight, whole in zip(layer, wholes, strict=True):
            # Buffers, such as a router's selection bias, need all their digits.
            whole = whole.to(self._dtype) if weight.is_parameter and not weight.keeps_digits else whole
            tied = self._skeleton.all_tied_weights_keys if is_stock else {}
            for name in [name for name in weight.names if name not in tied] or [weight.name]:
                tensors[name] = whole
        if is_stock:
            tensors = revert_weight_conversion(self._skeleton, tensors)
        file = next(self._names)
        try:
            # safetensors refuses views that overlap or are strided.
            separate = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
            save_file(separate, self._draft / file, {"format": "pt"})
        except SafetensorError as error:
            raise StorageError(f"Cannot write {self._folder / file}: {error}. Is the disk full?") from None
        self._index["weight_map"].update(dict.fromkeys(tensors, file))
        self._index["metadata"]["total_size"] += sum(tensor.nbytes for tensor in tensors.values())

    def finish(self) -> None:
        assert self._draft is not None
        (self._draft / INDEX).write_text(json.dumps(self._index, indent=2))
        if isinstance(self._skeleton, PreTrainedModel):
            config = copy.deepcopy(self._skeleton.config)
            config.architectures, config.dtype = [type(self._skeleton).__name__], self._dtype
            config.save_pretrained(self._draft)
            if self._skeleton.can_generate():
                self._skeleton.generation_config.to_json_file(self._draft / "generation_config.json")
        written = sorted(self._draft.iterdir(), key=lambda path: path.name == INDEX)
        # Without its index, a half-replaced model cannot be loaded by mistake.
        for path in sorted(self._earlier, key=lambda path: path.name not in (INDEX, SINGLE)):
            path.unlink()
        for path in written:
            shutil.copymode(self._draft / INDEX, path)
            os.replace(path, self._folder / path.name)

    def discard(self) -> None:
        if self._draft is not None:
            shutil.rmtree(self._draft, ignore_errors=True)
