"""Answers a stock model's questions about its batch from host memory.

Before its first layer, a transformers model asks whether the mask has any padding, or the positions any second
document. On a GPU each answer makes the host wait until the last pass has ended. The host has the batch too.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from sennit.core.torch_private import changes_in_place, tree_leaves, tree_map
from sennit.core.world import HOST

QUESTIONS = {"__bool__", "item"}
# What may lie between the batch and a question. None of these is random or works in place.
STEPS = {
    *("to", "bool", "long", "int", "__getitem__", "unsqueeze", "view", "expand", "arange", "ones_like"),
    *("add", "sub", "__add__", "__sub__", "eq", "ne", "__eq__", "__ne__", "__invert__"),
    *("diff", "cumsum", "sum", "all", "any"),
}


class HostChecks(TorchFunctionMode):
    """Notes how each integer tensor follows from the batch, and repeats that on the host when a value is asked for."""

    def __init__(self, blocks: Iterable[nn.Module]) -> None:
        super().__init__()
        self._known: dict[int, tuple[Tensor, int, Callable[[], Tensor]]] = {}
        """By id: a tensor on the device, its count of changes in place, and what gives its values on the host."""
        self._active = ExitStack()
        for block in blocks:
            # Within the layers, watching each call would cost more than it saves.
            block.register_forward_pre_hook(lambda *_: self._active.close(), prepend=True)

    def until_first_block(self, on_device: Mapping[str, Any], on_host: Mapping[str, Any]) -> ExitStack:
        for key, tensor in on_device.items():
            original = on_host.get(key)
            if isinstance(original, Tensor) and original.is_cpu and not tensor.is_floating_point():
                self._known[id(tensor)] = tensor, changes_in_place(tensor), original.detach
        self._active.callback(self._known.clear)
        self._active.enter_context(self)
        return self._active

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        kwargs = kwargs or {}
        if name not in QUESTIONS and name not in STEPS:
            return func(*args, **kwargs)
        sources = {id(leaf): self._source(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)}
        if not all(sources.values()):
            return func(*args, **kwargs)

        def on_host() -> Any:
            def host_value(leaf: Any) -> Any:
                source = sources.get(id(leaf))
                return source() if source else HOST if isinstance(leaf, torch.device) else leaf

            host_args, host_kwargs = tree_map(host_value, (args, kwargs))
            return func(*host_args, **host_kwargs)

        if name in QUESTIONS:
            return on_host()
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and not result.is_floating_point():
            self._known[id(result)] = result, changes_in_place(result), on_host
        return result

    def _source(self, tensor: Tensor) -> Callable[[], Tensor] | None:
        _, version, source = self._known.get(id(tensor), (None, None, None))
        return source if source and version == changes_in_place(tensor) else None
