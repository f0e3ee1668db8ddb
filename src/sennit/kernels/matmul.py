"""A matmul outside autograd, for the kernels that run on any device. What a CPU needs for it is in `cpu/matmul.py`."""

from torch import Tensor

from sennit.kernels.cpu import matmul as on_cpu


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return on_cpu.matmul(left, right) if right.is_cpu else left @ right


def add_matmul(total: Tensor, left: Tensor, right: Tensor, overwrite: bool = False) -> None:
    """Adds `left @ right` to `total`, which may have more digits. With `overwrite` its old contents are not read."""
    if left.dtype == total.dtype and not (right.is_cpu and on_cpu.has_faster_way(left, right)):
        total.addmm_(left, right, beta=int(not overwrite))
    elif overwrite:
        total.copy_(matmul(left, right))
    else:
        total.add_(matmul(left, right))
