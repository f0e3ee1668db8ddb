"""From a user's files to batches of tokens."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sennit.data.cache import prepare
    from sennit.data.corpus import Corpus
    from sennit.data.separation import can_separate_documents

__all__ = ["Corpus", "can_separate_documents", "prepare"]
_HOMES = {"Corpus": "corpus", "can_separate_documents": "separation", "prepare": "cache"}


def __getattr__(name: str) -> Any:
    # The command line checks options and files before it pays for importing torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
