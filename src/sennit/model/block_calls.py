"""Steps in between a model's own `forward` and its blocks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from torch import nn

from sennit.core.torch_private import intercept_calls
from sennit.errors import LayoutError

Handler = Callable[[str, Callable[[], Any], Any], Any]
"""Gets a block's path, a function that runs the block, and its arguments. Returns what the model will see."""


class Leave(BaseException):
    """Ends the model's forward early, which then returns None. No `except Exception` in a model can catch it."""


class BlockCalls:
    def __init__(self, model: nn.Module, paths: Iterable[str]) -> None:
        self._handler: Handler | None = None
        for path in paths:
            # Outside the block's hooks, so that a block that is left out neither gathers weights nor records outputs.
            intercept_calls(model.get_submodule(path), partial(self._call, path))
        intercept_calls(model, _until_left)

    @contextmanager
    def handled_by(self, handler: Handler) -> Iterator[None]:
        self._handler = handler
        try:
            yield
        finally:
            self._handler = None

    def _call(self, path: str, run: Callable[[], Any], arguments: Any) -> Any:
        if self._handler is None:
            raise LayoutError("This rank holds one stage of the model. Use the engine's step, evaluate or predict.")
        return self._handler(path, run, arguments)


def _until_left(run: Callable[[], Any], _arguments: Any) -> Any:
    with suppress(Leave):
        return run()
