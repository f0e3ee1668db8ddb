"""Opens a multimodal model's processor, once a row with an image has been found."""

import inspect
from typing import Any

import transformers

from sennit.data.images import Processor
from sennit.errors import DataError, ModelError


def open_processor(config: Any, name: str, hub: dict[str, Any], where: str) -> tuple[Processor, Any]:
    """Also returns its chat template. `where` is the row that needs it."""
    token_id = getattr(config, "image_token_id", None)
    if token_id is None or getattr(config, "vision_config", None) is None:
        raise DataError(f"{where} has an image, but {name} reads only text. Use a multimodal model, or take it out.")
    try:
        try:
            processor = transformers.AutoProcessor.from_pretrained(name, **hub)
        except (ImportError, ValueError, OSError, TypeError):
            processor = _for_images_alone(config, name, hub)
        if not hasattr(processor, "image_processor"):
            raise ValueError("it has no image processor")
        return Processor(processor, token_id), processor.chat_template
    except Exception as error:  # As with the tokenizer, a damaged file can raise anything.
        cause = " ".join(str(error).split())[:300]
        raise ModelError(
            f"{where} has an image, but the processor of {name} cannot be opened ({cause}). Save it beside the "
            "config with processor.save_pretrained, and install what it needs, such as torchvision."
        ) from None


def _for_images_alone(config: Any, name: str, hub: dict[str, Any]) -> Any:
    """Without the parts for video and sound. Those need torchvision and the like, while images need only Pillow."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    kind: Any = transformers.PROCESSOR_MAPPING[type(config)]
    settings, _ = kind.get_processor_dict(name, revision=hub["revision"])
    settings |= dict.fromkeys(kind.get_attributes())
    settings["image_processor"] = AutoImageProcessor.from_pretrained(name, **hub)
    settings["tokenizer"] = transformers.AutoTokenizer.from_pretrained(name, **hub)
    unchecked = type(kind.__name__, (kind,), {"check_argument_for_proper_class": lambda *_: None})
    accepted = inspect.signature(kind.__init__).parameters
    return unchecked(**{key: value for key, value in settings.items() if key in accepted})
