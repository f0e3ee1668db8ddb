"""What a block's forward leaves for its second run, under activation checkpointing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

Value = TypeVar("Value")
_running: ContextVar["Replay | None"] = ContextVar("replay", default=None)


class Replay:
    """One call of a block. Its first run takes notes, and later runs read them back in the same order."""

    def __init__(self) -> None:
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
