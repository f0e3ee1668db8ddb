"""In a 16-bit pass, parameters are rounded and buffers are not. Some stock models rely on exceptions."""

import copy
import re

import torch
from torch import nn

from sennit.model.traits import SELECTION_BIASES, inner_stock_models


def exceptions(model: nn.Module, dtype: torch.dtype) -> set[torch.Tensor]:
    """The parameters that `from_pretrained` would keep in fp32, and the saved buffers that it would make in `dtype`."""
    found: set[torch.Tensor] = set()
    for stock in inner_stock_models(model) if dtype != torch.float32 else ():
        for pattern in stock._keep_in_fp32_modules_strict or ():
            found.update(each for name, each in stock.named_parameters() if re.search(pattern.replace("*", ".*"), name))
        saved = stock.state_dict().keys()
        buffers = {
            name: buffer
            for name, buffer in stock.named_buffers()
            if name in saved and buffer.is_floating_point() and not re.search(r"\.running_(mean|var)$", name)
            if not name.endswith(SELECTION_BIASES)
        }
        if buffers and stock.base_model is stock:
            with torch.device("meta"):
                twin = type(stock)._from_config(copy.deepcopy(stock.config), dtype=dtype)
            found.update(
                buffers[name] for name, each in twin.named_buffers() if name in buffers and each.dtype == dtype
            )
    return found
