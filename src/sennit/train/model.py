"""Opens the model that a run's settings name."""

import re
from typing import Any

from sennit.errors import ModelError, OptionError
from sennit.files.opening import open_model
from sennit.model.lora import add_lora
from sennit.model.origin import find_origins
from sennit.train.settings import Settings, parse_overrides


def open_trainable_model(settings: Settings) -> Any:
    """The model, with no weights read yet, and all but the trainable parameters frozen."""
    model = open_model(
        settings.model,
        seed=settings.seed,
        revision=settings.revision,
        attn_implementation=settings.attn_implementation,
        trust_remote_code=settings.trust_remote_code,
        **parse_overrides(settings.override),
    )
    require_trainable(model, settings.model, settings.seq_len)
    if settings.trainable is not None:
        _freeze_all_but(model, settings.trainable)
    return model


def require_trainable(model: Any, name: str, seq_len: int) -> None:
    if not model.can_generate() or model.config.is_encoder_decoder:
        raise ModelError(
            f"{name} is a {type(model).__name__}, and `sennit train` needs a causal language model. "
            "Train other models with sennit.parallelize."
        )
    longest = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if longest and seq_len > longest:
        raise OptionError(f"seq_len={seq_len} is past the model's {longest} positions. Use {longest} or less.")


def with_adapters(model: Any, settings: Settings) -> Any:
    if settings.lora_rank is None:
        return model
    if find_origins(model)[model][0].files is None:
        raise ModelError(f"{settings.model} has no weights, so there is nothing to adapt. Leave out --lora-rank.")
    chosen = [parameter for parameter in model.parameters() if parameter.requires_grad and settings.trainable]
    model = add_lora(model, settings.lora_rank, settings.lora_alpha)
    for parameter in chosen:
        parameter.requires_grad_()
    return model


def _freeze_all_but(model: Any, pattern: str) -> None:
    # A tied weight trains if any of its names matches.
    named = dict(model.named_parameters(remove_duplicate=False))
    chosen = {parameter for name, parameter in named.items() if re.search(pattern, name)}
    if not chosen:
        names = list(named)
        raise OptionError(
            f"trainable='{pattern}' matches no parameter. Their names look like {names[len(names) // 2]} "
            f"and {names[-1]}."
        )
    for parameter in model.parameters():
        parameter.requires_grad_(parameter in chosen)
