"""Finds the parts of a multimodal model that run only on images or sound."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

ENCODES = ("get_image_features", "get_video_features", "get_audio_features")


def find_towers(model: nn.Module) -> dict[str, nn.Module]:
    """By path: the encoders and projectors that stand beside a stock model's language model. Empty for a text model."""
    towers: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        if isinstance(module, PreTrainedModel) and any(hasattr(module, name) for name in ENCODES):
            towers |= {f"{path}.{name}".lstrip("."): tower for name, tower in _beside_text(module).items()}
    return towers


def modules_in_towers(model: nn.Module) -> set[nn.Module]:
    return {module for tower in find_towers(model).values() for module in tower.modules()}


def _beside_text(stock: Any) -> dict[str, nn.Module]:
    try:
        embedding = stock.get_input_embeddings()
        head = stock.get_output_embeddings()
    except (NotImplementedError, AttributeError):
        return {}
    text = [child for child in stock.children() if embedding in child.modules()]
    # Where the embedding has no language model of its own around it, its neighbours are the text's layers.
    if stock.config.is_encoder_decoder or not any(isinstance(child, PreTrainedModel) for child in text):
        return {}
    return {
        name: child
        for name, child in stock.named_children()
        if child not in text and head not in child.modules() and next(child.parameters(), None) is not None
    }
