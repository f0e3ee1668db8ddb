"""Lets copies of a model run on the CPU though flash-linear-attention, causal-conv1d or mamba-ssm is installed.

Before 5.25, transformers hands those packages every tensor, and they raise on one that is not on a GPU. Every trial on
such a model would then fail. This gives its functions the rule of later releases: a CPU tensor takes PyTorch's path.
"""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn


def keep_cpu_tensors_from_gpu_packages(model: nn.Module) -> None:
    for name in {kind.__module__ for module in model.modules() for kind in type(module).__mro__}:
        if name.startswith("transformers.models.") and name in sys.modules:
            for value in list(vars(sys.modules[name]).values()):
                _choose_by_device(value)


def _choose_by_device(value: Any) -> None:
    """transformers keeps the two implementations in a closure. With `kernels` installed, a module wraps that."""
    function = type(value).forward if isinstance(value, nn.Module) else value
    if not inspect.isfunction(function) or not function.__closure__:
        return
    cells = dict(zip(function.__code__.co_freevars, function.__closure__, strict=True))
    if isinstance(value, nn.Module) and "func" in cells:
        _choose_by_device(cells["func"].cell_contents)
    elif {"implementation", "torch_function"} <= cells.keys() and "supported_devices" not in cells:
        packaged = cells["implementation"].cell_contents
        plain = cells["torch_function"].cell_contents
        if packaged is not plain and getattr(packaged, "func", None) is not _by_device:
            cells["implementation"].cell_contents = partial(_by_device, packaged, plain)


def _by_device(packaged: Callable[..., Any], plain: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    first = next(each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
    return (plain if first.is_cpu else packaged)(*args, **kwargs)
