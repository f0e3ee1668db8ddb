"""Opens a Hugging Face model without reading its weights."""

import contextlib
import copy
import logging
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from sennit.errors import ModelError, OptionError
from sennit.hf.files import WeightFiles
from sennit.hf.hub import download_lock, pin_commit
from sennit.hf.seeding import SeededWeights, initialise_buffers
from sennit.options import refuse_unknown, require_count
from sennit.region import Region
from sennit.weights import Source, list_weights, skeleton_of

log = logging.getLogger("sennit")

HUB_KEYWORDS = ("revision", "cache_dir", "token", "local_files_only", "subfolder", "force_download")
IMPLEMENTATION_KEYWORDS = ("attn_implementation", "experts_implementation")


class Origin:
    """Where an opened model's weights will come from. Wrapping or renaming its modules does not confuse it."""

    def __init__(
        self, model: Any, files: WeightFiles | None, seeded: SeededWeights, dtype: torch.dtype, commit: str | None
    ) -> None:
        self.paths = {module: path for path, module in model.named_modules()}
        self.files, self.usual_dtype = files, dtype
        self.commit = commit
        """Of a model from the Hub."""
        self._seeded = seeded
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}

    def source(self, name: str) -> Source:
        return self.files if self.files is not None and name in self.files else self._seeded

    def read(self, name: str, region: Region, stored: torch.Tensor) -> None:
        self.source(name).read(name, region, stored)

    def dtype(self, name: str) -> torch.dtype:
        return self.source(name).dtype(name)

    def shape(self, name: str) -> torch.Size | None:
        return self._shapes.get(name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Origin":
        twin = copy.copy(self)
        memo[id(self)] = twin
        twin.paths = copy.deepcopy(self.paths, memo)
        return twin


def find_origins(model: nn.Module) -> dict[nn.Module, tuple[Origin, str]]:
    """For each module that came from `open_model`, its origin and its path there."""
    origins = {vars(module).get("_sennit_origin") for module in model.modules()}
    return {module: (origin, path) for origin in origins if origin for module, path in origin.paths.items()}


def open_model(model: Any, *, seed: int = 0, trust_remote_code: bool = False, **keywords: Any) -> Any:
    """The stock transformers model, in training mode, with no weights read. `parallelize` reads each rank's own.

    `model` is a Hub name, a folder or a config. Without weight files, the weights come from `seed`, and are the same
    in every layout. The other keywords are `from_pretrained`'s: `revision`, `attn_implementation` and the like, and
    values that override the config's. All files of a Hub model come from one commit, the same on every rank.
    """
    require_count("seed", seed, least=0)
    if not isinstance(model, str | os.PathLike | transformers.PreTrainedConfig):
        raise ModelError(
            f"open_model takes a Hub name, a folder or a config, not a {type(model).__name__}. "
            "A model that is already built goes straight to parallelize."
        )
    given = {key: keywords.pop(key) for key in (*HUB_KEYWORDS, *IMPLEMENTATION_KEYWORDS) if key in keywords}
    hub = {key: value for key, value in given.items() if key in HUB_KEYWORDS and value is not None}
    implementations = {key: value for key, value in given.items() if key not in HUB_KEYWORDS and value is not None}
    # Master weights are fp32 whatever the files hold, and `precision` sets the type of a pass.
    for key in ("dtype", "torch_dtype"):
        keywords.pop(key, None)
    name = None if isinstance(model, transformers.PreTrainedConfig) else os.fspath(model)
    if commit := None if name is None else pin_commit(name, hub):
        hub["revision"] = commit
    config = keywords.pop("config", None) or (model if name is None else read_config(name, trust_remote_code, hub))
    opened = build_model(with_overrides(config, keywords), trust_remote_code, implementations)
    initialise_buffers(opened, seed)
    skeleton = skeleton_of(opened)
    files = None
    if name is not None:
        files = WeightFiles.find(name, skeleton, hub)
        if opened.can_generate():
            with download_lock(name, hub), contextlib.suppress(OSError):
                opened.generation_config = transformers.GenerationConfig.from_pretrained(name, **hub)
    if files is not None:
        _check_complete(opened, files, str(name))
    origin = Origin(opened, files, SeededWeights(skeleton, seed), stored_dtype(config), commit)
    for module in opened.modules():
        if isinstance(module, transformers.PreTrainedModel):
            module._sennit_origin = origin
    opened.register_load_state_dict_pre_hook(_make_room_for)
    return opened.train()


def _make_room_for(model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """PyTorch drops what is loaded into a parameter without values, such as a saved adapter."""
    vars(model)["_sennit_loaded_into"] = True
    for name, parameter in model.named_parameters(prefix.removesuffix("."), remove_duplicate=False):
        if parameter.is_meta and name in state:
            room = nn.Parameter(torch.empty_like(parameter, device="cpu"), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, room)


def was_loaded_into(model: nn.Module) -> bool:
    return any(vars(module).get("_sennit_loaded_into") for module in model.modules())


def read_config(name: str, trust_remote_code: bool, hub: dict[str, Any]) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code, **hub)
    except Exception as error:  # Missing, damaged and invalid configs raise many unrelated types.
        cause = " ".join(str(error).split())
    if "trust_remote_code" in cause:
        raise ModelError(
            f"{name} needs to run its own Python code. If you trust it, pass --trust-remote-code or "
            "trust_remote_code=True."
        )
    if not Path(name).exists():
        raise ModelError(
            f"Cannot find the model {name!r}: it is not a folder, and the Hub did not give it. Check the name, the "
            f"revision, and your access. ({cause[:200]})"
        )
    raise ModelError(f"Cannot read {Path(name, 'config.json')}: {cause[:400]}")


def has_vocabulary(tokenizer: Any) -> bool:
    """Given only a config, transformers builds a tokenizer that knows nothing but its special tokens."""
    return len(tokenizer) > len(tokenizer.all_special_ids) + 1


def stored_dtype(config: Any) -> torch.dtype:
    """The type that the config says the weights are in."""
    return config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32


def with_overrides(config: Any, overrides: dict[str, Any]) -> Any:
    config = copy.deepcopy(config)
    if getattr(config, "quantization_config", None):
        raise ModelError(
            f"{Path(config.name_or_path, 'config.json')} has a quantization_config, and quantized weights cannot be "
            "trained. Use a bf16 or fp32 copy of the model."
        )
    unknown = [key for key in overrides if not hasattr(config, key)]
    refuse_unknown(unknown, config.to_dict(), f"key in a {type(config).__name__} called")
    try:
        config.update(overrides)
    except Exception as error:  # The config's validators have exception types of their own.
        raise OptionError(f"The config refuses an override: {' '.join(str(error).split())}") from None
    return config


def build_model(config: Any, trust_remote_code: bool, implementations: dict[str, Any], device: str = "meta") -> Any:
    stock = [getattr(transformers, name, None) for name in config.architectures or ()]
    keywords = {"dtype": torch.float32, **implementations}
    try:
        with torch.device(device):
            if stock and stock[0] is not None and isinstance(config, stock[0].config_class):
                return stock[0]._from_config(config, **keywords)
            return transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=trust_remote_code, **keywords
            )
    except (ValueError, ImportError, KeyError, TypeError, RuntimeError, ZeroDivisionError) as error:
        raise ModelError(f"Cannot build a model from this {type(config).__name__}: {str(error)[:400]}") from error


def _check_complete(model: Any, files: WeightFiles, name: str) -> None:
    missing = [weight.name for weight in list_weights(model) if weight.is_parameter and weight.name not in files]
    # A new head or pooler is ordinary. A hole in the numbered layers is damage.
    if holes := [path for path in missing if any(part.isdigit() for part in path.split(".")) or "embed" in path]:
        raise ModelError(
            f"The files of {name} have no {holes[0]} ({len(holes)} missing in all). Check that the config fits them."
        )
    if missing:
        log.warning("The files of %s have no %s. These start from the seed.", name, ", ".join(missing))
