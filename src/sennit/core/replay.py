"""What a block's forward leaves for its second run, under activation checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor

from sennit.core.torch_private import TorchDispatchMode, tree_map_only

Value = TypeVar("Value")
_running: ContextVar["Replay | None"] = ContextVar("replay", default=None)


class Replay:
    """One call of a block. Its first run takes notes, and later runs read them back in the same order."""

    def __init__(self, keeps_attention: bool = False) -> None:
        self.keeps_attention = keeps_attention
        self.notes: list[Any] = []
        self.unread: Iterator[Any] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)
            self.unread = iter(self.notes)


def is_replaying() -> bool:
    return (replay := _running.get()) is not None and replay.unread is not None


def remembered(make: Callable[[], Value]) -> Value:
    """`make()`, or in a block's second run what that gave in the first."""
    replay = _running.get()
    if replay is None:
        return make()
    if replay.unread is not None:
        return next(replay.unread)
    replay.notes.append(make())
    return replay.notes[-1]


def kept_attention(dropout: float) -> AbstractContextManager[Any]:
    """Put it around a call of fused attention. A block that keeps attention's output then runs that kernel once.

    With dropout it runs twice, or what follows it would draw other random numbers the second time.
    """
    replay = _running.get()
    return _KeepAttention() if replay and replay.keeps_attention and not dropout else nullcontext()


class _KeepAttention(TorchDispatchMode):
    """It works below autograd, which still records the call both times, and so finds all that backward needs.

    PyTorch's selective checkpointing does the same, but takes every operator of a block through Python.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if not name.startswith(("_scaled_dot_product", "_varlen_attn")):
            return func(*args, **kwargs or {})
        # Autograd gets aliases. It would attach its graph to the kept tensors themselves, and so keep that alive.
        return tree_map_only(Tensor, Tensor.detach, remembered(lambda: func(*args, **kwargs or {})))
