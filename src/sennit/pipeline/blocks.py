"""Steps in between a model's own `forward` and its blocks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn

from sennit.errors import LayoutError

Handler = Callable[[str, Callable[[], Any], Any], Any]
"""Gets a block's path, a function that runs the block, and its arguments. Returns what the model will see."""


class Leave(BaseException):
    """Ends the model's forward early. No `except Exception` in a model can catch it."""


class Blocks:
    def __init__(self, model: nn.Module, paths: Iterable[str]) -> None:
        self._handler: Handler | None = None
        for path in paths:
            block = model.get_submodule(path)
            # Outside the block's hooks, so that a block that is left out neither gathers weights nor records outputs.
            vars(block)["_call_impl"] = partial(self._call, path, block)

    @contextmanager
    def handled_by(self, handler: Handler) -> Iterator[None]:
        self._handler = handler
        try:
            yield
        except Leave:
            pass
        finally:
            self._handler = None

    def _call(self, path: str, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._handler is None:
            raise LayoutError("This rank holds one stage of the model. Use the engine's step, evaluate or predict.")
        return self._handler(path, partial(type(block)._call_impl, block, *args, **kwargs), (args, kwargs))
