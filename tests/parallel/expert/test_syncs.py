"""Counts the operators in an MoE layer that would make the host wait for a GPU."""

from unittest import mock

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from families import tiny_model
from harness import on_ranks
from sennit.kernels.experts.grouped import GroupedBackend
from sennit.moe import MoE, shard_experts

BLOCKS = {
    "mixtral": lambda: tiny_model("mixtral").model.layers[0].mlp,
    "gpt_oss": lambda: tiny_model("gpt_oss").model.layers[0].mlp,
    "own": lambda: MoE(32, 8, width=16, capacity_factor=1.0, groups=2, top_groups=1),
}


class Waits(TorchDispatchMode):
    """Notes operators whose result, or its shape, the host must read. A tensor that `cpu` gave is free to read."""

    def __init__(self):
        super().__init__()
        self.seen, self.on_host = [], []

    def is_on_host(self, tensor):
        return any(tensor.untyped_storage() is other.untyped_storage() for other in self.on_host)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if args and isinstance(args[0], torch.Tensor) and self.is_on_host(args[0]):
            self.on_host += [result] if isinstance(result, torch.Tensor) else []
        elif operator.overloadpacket.__name__ in ("index", "index_put", "index_put_"):
            self.seen += ["mask" for index in args[1] if index is not None and index.dtype == torch.bool]
        elif {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
            self.seen.append(str(operator))
        return result


class Copies(TorchFunctionMode):
    """On the CPU these reach no operator."""

    def __init__(self, waits):
        super().__init__()
        self.waits = waits

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.__name__
        if name in ("tensor", "new_tensor") or (name in ("cpu", "tolist") and not self.waits.is_on_host(args[0])):
            self.waits.seen.append(name)
        if name == "cpu":
            self.waits.on_host.append(result)
        return result


def waits_in(name, is_grouped=True):
    block, hidden = shard_experts(BLOCKS[name]()), torch.randn(2, 9, 32, requires_grad=True)
    with mock.patch.object(GroupedBackend, "suits", return_value=is_grouped), Waits() as waits, Copies(waits):
        output = block(hidden)
        (output[0] if isinstance(output, tuple) else output).sum().backward()
    return waits.seen


@pytest.mark.parametrize("name", BLOCKS)
def test_one_rank_never_waits(name):
    assert waits_in(name) == []


def test_the_exchange_waits_once():
    assert on_ranks(waits_in, 2, "mixtral") == [["cpu"]] * 2


def test_the_count_sees_a_wait():
    assert "tolist" in waits_in("mixtral", is_grouped=False)
    values = torch.ones(3)
    with Waits() as waits:
        values[values > 0].sum().item()
    assert waits.seen == ["mask", "aten._local_scalar_dense.default"]
