"""The one way in which Sennit changes a module's `forward`.

Several features may patch one module. Each names its layer here, so the order in which they are applied never matters.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import partial
from typing import Any

from torch import nn

Forward = Callable[..., Any]
TABLE = "_sennit_patches"


class Patch(IntEnum):
    """From the innermost, next to the module's own `forward`, to the outermost."""

    ORIGINAL = 0
    KERNEL = 1
    """The same result, sooner."""
    SHARDING = 2
    """This rank's share of the work, and its collectives."""
    LAZY_LOGITS = 3
    COMPILE = 4
    FAKE_QUANT = 5
    ATTENTION_BACKEND = 6
    """It and the next three are inside activation checkpointing, so that they hold in a block's second run too."""
    ROUTER_REPLAY = 7
    DOCUMENTS = 8
    PAGING = 9
    ACTIVATION_CHECKPOINTING = 10
    CALLER = 11
    """Watches or redirects calls."""


def wrap_forward(module: nn.Module, patch: Patch, wrap: Callable[[Forward], Forward]) -> None:
    """`wrap` gets the `forward` of the layers inside `patch`, and returns the new one."""
    vars(module).setdefault(TABLE, {Patch.ORIGINAL: partial(_instead, module.forward)})[patch] = wrap
    _compose(module)


def around_forward(module: nn.Module, patch: Patch, run: Callable[..., Any], *first: Any) -> None:
    """A call of the module becomes `run(*first, inner_forward, *args, **kwargs)`."""
    wrap_forward(module, patch, partial(partial, run, *first))


def replace_forward(module: nn.Module, patch: Patch, forward: Forward) -> None:
    wrap_forward(module, patch, partial(_instead, forward))


def remove_patch(module: nn.Module, patch: Patch) -> None:
    if is_patched(module, patch):
        del vars(module)[TABLE][patch]
        _compose(module)


def is_patched(module: nn.Module, patch: Patch) -> bool:
    return patch in vars(module).get(TABLE, ())


def _compose(module: nn.Module) -> None:
    forward = None
    for _, wrap in sorted(vars(module)[TABLE].items()):
        forward = wrap(forward)
    vars(module)["forward"] = forward


def _instead(forward: Forward, _inner: object) -> Forward:
    return forward
