"""Train Mixture-of-Experts and dense models across processes. The layout never changes the result."""

import importlib
from typing import TYPE_CHECKING, Any

from sennit.core.layout import Layout
from sennit.errors import DataError, LayoutError, ModelError, OptionError, RankError, SennitError, StorageError

if TYPE_CHECKING:
    from sennit.engine import Engine, Report, parallelize
    from sennit.files.opening import open_model
    from sennit.verification import Verdict, verify

__all__ = [
    "DataError",
    "Engine",
    "Layout",
    "LayoutError",
    "ModelError",
    "OptionError",
    "RankError",
    "Report",
    "SennitError",
    "StorageError",
    "Verdict",
    "open_model",
    "parallelize",
    "verify",
]

# These need torch, which takes seconds to import. The command line reports a mistake without it.
_HOMES = {
    "Engine": "engine",
    "Report": "engine",
    "parallelize": "engine",
    "open_model": "files.opening",
    "verify": "verification",
    "Verdict": "verification",
}
_PUBLIC_MODULES = ("moe", "optim", "tensor")


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_MODULES:
        return importlib.import_module(f"sennit.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"sennit.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'sennit' has no attribute {name!r}")
