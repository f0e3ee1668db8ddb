"""The grouped path on Triton's products, for the cards and widths that `grouped_mm` has no kernel for."""

from functools import partial

import torch

from sennit.kernels.experts import grouped
from sennit.kernels.experts.grouped_products import GroupedProducts
from sennit.kernels.experts.operands import Routes, Stacks
from sennit.kernels.experts.steps import Steps

GROUPED_MM_CAPABILITIES: tuple[int, ...] = (9, 10)
"""On other cards `grouped_mm` copies the offsets to the host and loops. Empty this to use Triton's on any card."""


def supports(hidden: torch.Tensor, routes: Routes, stacks: Stacks) -> bool:
    is_packed = not all(isinstance(stack, torch.Tensor) for stack in stacks[:2])
    if not (hidden.is_cuda and hidden.dtype == torch.bfloat16 and len(stacks.up) > 0) or is_packed:
        return False
    major, _ = torch.cuda.get_device_capability(hidden.device)
    return major >= 8 and not (major in GROUPED_MM_CAPABILITIES and grouped.supports(hidden, routes, stacks))


def _products(routes: Routes, steps: Steps) -> GroupedProducts:
    from sennit.kernels.experts.triton_products import TritonProducts  # Triton is optional.

    return TritonProducts(routes, steps)


forward = partial(grouped.forward, make_products=_products)
backward = partial(grouped.backward, make_products=_products)
