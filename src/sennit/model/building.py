"""Builds a stock transformers model from a config."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers

from sennit.errors import ModelError, OptionError
from sennit.options import refuse_unknown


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
    stock = getattr(transformers, config.architectures[0], None) if config.architectures else None
    keywords = {"dtype": torch.float32, **implementations}
    try:
        with torch.device(device):
            if stock is not None and isinstance(config, stock.config_class):
                return stock._from_config(config, **keywords)
            return transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=trust_remote_code, **keywords
            )
    except (ValueError, ImportError, KeyError, TypeError, RuntimeError, ZeroDivisionError) as error:
        raise ModelError(f"Cannot build a model from this {type(config).__name__}: {str(error)[:400]}") from error
