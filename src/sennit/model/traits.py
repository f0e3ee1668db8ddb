"""What the engine needs to know about a model, found from its structure and its config."""

import inspect
from typing import Any

import transformers
from torch import nn
from transformers import PreTrainedModel

from sennit.errors import ModelError
from sennit.model.structure import find_experts

# What transformers' models take through **kwargs.
EXTRA_INPUTS = ("shift_labels", "cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "token_type_ids", "position_ids")
SELECTION_BIASES = ("e_score_correction_bias", "expert_bias")


def stock_model(model: nn.Module) -> Any:
    """`model` if it is a transformers model, and otherwise None."""
    return model if isinstance(model, PreTrainedModel) else None


def inner_stock_models(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, PreTrainedModel)]


def take_over_recomputation(model: nn.Module) -> bool:
    """Turns transformers' activation checkpointing off, and says if it was on.

    Ours takes its place, because the reentrant kind loses the gradients of the balance terms.
    """
    checkpointed = [module for module in model.modules() if getattr(module, "gradient_checkpointing", False) is True]
    for module in checkpointed:
        vars(module)["gradient_checkpointing"] = False
    return bool(checkpointed)


def accepted_inputs(model: nn.Module) -> set[str] | None:
    """The batch keys that go to the model. None means all of them."""
    stock = stock_model(model)
    parameters = inspect.signature((stock or model).forward).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return set(parameters)
    return {*parameters, *EXTRA_INPUTS} if stock else None


def training_keywords(model: nn.Module) -> dict[str, Any]:
    """Turns off the cache, and the balance term that the model would add to its loss."""
    stock = stock_model(model)
    if stock is None:
        return {}
    config = stock.config.get_text_config()
    return {key: False for key in ("use_cache", "output_router_logits") if getattr(config, key, False)}


def stop_ids(generation_config: Any) -> tuple[int, ...]:
    stops = generation_config.eos_token_id
    if stops is None:
        return ()
    return tuple(stops) if isinstance(stops, list) else (stops,)


def vocabulary_size(model: nn.Module) -> int | None:
    stock = stock_model(model)
    if stock is None or stock.main_input_name != "input_ids":
        return None
    return getattr(stock.get_input_embeddings(), "num_embeddings", None)


def predicts_next_token(model: nn.Module) -> bool | None:
    """Whether the model's loss shifts the labels by one. None if only running it can tell."""
    stock = stock_model(model)
    return None if stock is None else stock.can_generate() and not stock.config.is_encoder_decoder


def is_stock_language_model(model: nn.Module) -> bool:
    """Whether it is one of transformers' own classes, which `make models` tries, and not a subclass or remote code."""
    return type(model).__module__.startswith("transformers.") and bool(predicts_next_token(model))


def find_routers(model: nn.Module) -> list[tuple[nn.Module, int]]:
    """The modules that transformers takes `router_logits` from, and the logits' place in their output."""
    found = {}
    for stock in inner_stock_models(model):
        recorders = (stock._can_record_outputs or {}).get("router_logits", [])
        for recorder in recorders if isinstance(recorders, list) else [recorders]:
            kind = getattr(recorder, "target_class", recorder)
            layer_name = getattr(recorder, "layer_name", None)
            for path, module in stock.named_modules():
                is_kind = isinstance(kind, type) and isinstance(module, kind)
                if is_kind and (layer_name is None or f".{layer_name.strip('.')}." in f".{path}."):
                    found[module] = getattr(recorder, "index", 1)
    return list(found.items())


def require_router_logits(model: nn.Module, feature: str) -> None:
    """Before 5.20, transformers records none for some families, such as DeepSeek and GLM, or Granite in 5.17."""
    release = tuple(map(int, transformers.__version__.split(".")[:2]))
    if release < (5, 20) and stock_model(model) and find_experts(model) and not find_routers(model):
        raise ModelError(
            f"{feature} needs the router logits of {type(model).__name__}, which transformers "
            f"{transformers.__version__} does not give. Install transformers 5.20 or later, or leave it out."
        )


def configured_balance_weight(model: nn.Module) -> float | None:
    stock = stock_model(model)
    return None if stock is None else getattr(stock.config.get_text_config(), "router_aux_loss_coef", None)
