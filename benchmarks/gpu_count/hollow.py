"""Lets a step at a large model's real widths run in seconds, by never computing a large tensor's values.

A large result is allocated and never touched, so the system gives it no memory. An operator that reads one only works
out its results' shapes. Small tensors, such as the routers' choices and all that follows from them, are real.
"""

import torch
from torch import Tensor
from torch._C._distributed_c10d import FakeWork
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

LARGE = 2**18


def tensors_in(tree) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def written_by(operator, args, kwargs) -> list[Tensor]:
    given = dict(zip((each.name for each in operator._schema.arguments), args, strict=False)) | kwargs
    changed = (each for each in operator._schema.arguments if each.alias_info and each.alias_info.is_write)
    return tensors_in([given.get(each.name) for each in changed])


def is_ordinary(tensors) -> bool:
    """False for DTensors, and for the fake tensors that they work out shapes on."""
    is_faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return not is_faking and all(type(each).__torch_dispatch__ is Tensor.__torch_dispatch__ for each in tensors)


def is_hollow(tensor: Tensor) -> bool:
    return getattr(tensor.untyped_storage(), "is_hollow", False)


class Hollow(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        given = tensors_in((args, kwargs))
        if not is_ordinary(given):
            is_wrapper = any(type(each).__name__ not in ("Tensor", "Parameter", "FakeTensor") for each in given)
            return NotImplemented if is_wrapper else operator(*args, **kwargs)
        is_meta = any(each.is_meta for each in given) or "meta" in str(kwargs.get("device"))
        only_renames = operator.is_view or torch.Tag.inplace_view in operator.tags or name == "_unsafe_view"
        if is_meta or only_renames or operator.namespace == "profiler" or name == "_local_scalar_dense":
            return operator(*args, **kwargs)
        if operator.namespace == "c10d":
            return _alone(operator, name, args)
        reads_hollow = any(map(is_hollow, given))
        if written := written_by(operator, args, kwargs):
            if not reads_hollow:
                return operator(*args, **kwargs)
            return (None, written[0], tuple(written))[min(2, len(operator._schema.returns))]
        if given and not reads_hollow and not name.startswith("new_") and max(map(Tensor.numel, given)) < 4096:
            return operator(*args, **kwargs)
        try:
            likes = _shapes_of(operator, given, args, kwargs)
        except (NotImplementedError, RuntimeError):  # The shapes depend on the values.
            return operator(*args, **kwargs)
        if not reads_hollow and name != "topk" and all(each.numel() < LARGE for each in tensors_in(likes)):
            result = operator(*args, **kwargs)
            return result.zero_() if "empty" in name else result
        result = tree_map_only(Tensor, _without_values, likes)
        if name == "topk":
            result[1].untyped_storage().is_hollow = False
            result[1].copy_(_even_routing(result[1].shape, args[0].shape[-1]))
        return result


def _shapes_of(operator, given, args, kwargs):
    def on_meta(tensor):
        return torch.ops.aten.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")

    kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory"}
    if "device" in kwargs or not given:
        kwargs["device"] = "meta"
    args, kwargs = tree_map_only(Tensor, on_meta, (args, kwargs))
    return operator(*args, **kwargs)


def _without_values(like: Tensor) -> Tensor:
    tensor = torch.ops.aten.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="cpu")
    if like.numel() < LARGE:
        return tensor.zero_()
    tensor.untyped_storage().is_hollow = True
    return tensor


def _even_routing(shape: torch.Size, experts: int) -> Tensor:
    """Each run of `experts` tokens takes one random set of experts, and turns it once round all of them."""
    tokens, k = shape[:-1].numel(), shape[-1]
    generator = torch.Generator().manual_seed(0)
    sets = torch.stack([torch.randperm(experts, generator=generator)[:k] for _ in range(-(-tokens // experts))])
    token = torch.arange(tokens)
    return ((sets[token // experts] + token[:, None]) % experts).view(shape)


def _alone(operator, name, args):
    """A collective, among ranks that all have what this one has."""
    if name == "allgather_" and not is_hollow(args[1][0]):
        for part in args[0][0]:
            part.copy_(args[1][0])
    work = FakeWork().boxed()
    return work if len(operator._schema.returns) == 1 else (args[0], work)
