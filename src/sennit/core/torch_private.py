"""Every private name of torch that Sennit uses, so that a new release of torch is checked against this one file.

`make test-versions` tries it on the oldest and the newest torch, and a test keeps such names out of the other files.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._pytree import (
    tree_any_only,
    tree_flatten,
    tree_flatten_with_path,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = ["tree_flatten", "tree_flatten_with_path", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]

BatchNorm = nn.modules.batchnorm._BatchNorm
Dropout = nn.modules.dropout._DropoutNd
foreach_div_ = torch._foreach_div_
foreach_norm = torch._foreach_norm
without_subclass_overrides = torch._C.DisableTorchFunctionSubclass
view_without_alias = torch.ops.aten._unsafe_view


def wrapper_subclass(kind: Any, like: Tensor, device: torch.device) -> Tensor:
    """A tensor of this subclass with a shape and a type, but no memory."""
    return Tensor._make_wrapper_subclass(kind, like.shape, like.stride(), dtype=like.dtype, device=device)


def changes_in_place(tensor: Tensor) -> int:
    return tensor._version


def gradient_hooks(parameter: Tensor) -> list[Any]:
    tables = parameter._backward_hooks, parameter._post_accumulate_grad_hooks
    return [hook for table in tables if table for hook in table.values()]


def writes_its_input(operator: Any) -> bool:
    return operator._schema.is_mutable


def backward_keeps_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def timeout_of(group: Any) -> timedelta | None:
    return getattr(getattr(group._get_backend(group._device_types[0]), "options", None), "_timeout", None)


@cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether oneDNN has instructions for this type on this processor."""
    has = torch.cpu.get_capabilities()
    # With plain AVX-512 it only imitates bf16, at a third of the speed of fp32.
    if dtype == torch.bfloat16 and has.get("avx512_f") and not (has.get("avx512_bf16") or has.get("amx_bf16")):
        return False
    name = {torch.bfloat16: "_is_mkldnn_bf16_supported", torch.float16: "_is_mkldnn_fp16_supported"}.get(dtype)
    return name is None or (torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)())


def onednn_linear(input: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(input, weight, None, "none", [], "")


@contextmanager
def dynamo_settings(**settings: Any) -> Iterator[None]:
    """Within it Dynamo also tries a function's graphs oldest first, and not the most recently used."""
    eval_frame: Any = torch._C._dynamo.eval_frame
    eval_frame._set_lru_cache(False)
    try:
        with torch._dynamo.config.patch(settings):
            yield
    finally:
        eval_frame._set_lru_cache(True)


# Modules.


def children_of(module: nn.Module) -> dict[str, Any]:
    """The table itself, with children that stand under several names."""
    return module._modules


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def forward_hooks(module: nn.Module) -> list[dict[int, Any]]:
    return [module._forward_pre_hooks, module._forward_hooks]


def intercept_calls(module: nn.Module, around: Callable[..., Any]) -> None:
    """Calling the module then calls `around(run, arguments)`, where `run()` runs its hooks and its `forward`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return around(partial(type(module)._call_impl, module, *args, **kwargs), (args, kwargs))

    vars(module)["_call_impl"] = call


# Pipelines.


def stage_inputs(stage: Any, micro_batch: int) -> list[Tensor]:
    """What a stage has received for a micro-batch that has not been through backward."""
    if hasattr(stage, "fwd_cache"):
        return stage.fwd_cache[micro_batch][1]
    return stage._forward_chunk_states[micro_batch].input_values


# FSDP.


def _parameter_group(unit: Any) -> Any:
    """None for a root that has no weights of its own."""
    state = unit._get_fsdp_state()
    # torch 2.11 has one group. Later releases have a list, with one for each mesh.
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return next(iter(groups), None)


def reduce_unused_weights_as_zeros(unit: Any, reduces_every_backward: bool) -> None:
    """FSDP reduces only the weights that have a gradient, and ranks that differ in those would mix up their sums.

    torch 2.13 has a setting for this, but its zeros are bf16 beside fp32 sums, which the reduce-scatter refuses.
    """
    group = _parameter_group(unit)
    if group is None:
        return
    post_backward = group.post_backward

    def fill_in_first(*_: object) -> None:
        # FSDP ends each backward by calling this for every unit, also for one that has never been gathered.
        if not hasattr(group.fsdp_params[0], "_unsharded_param"):
            return
        trainable = [parameter for parameter in group.fsdp_params if parameter.unsharded_param.requires_grad]
        took_part = group._training_state.name == "PRE_BACKWARD" or any(map(_has_gradient, trainable))
        # A unit that sat this backward out, as those of a rank's other stages do, has nothing new to reduce.
        if group.reduce_grads and (took_part or not reduces_every_backward):
            _give_all_a_gradient(trainable)
        post_backward()

    group.post_backward = fill_in_first


def _has_gradient(parameter: Any) -> bool:
    return parameter.unsharded_param.grad is not None or parameter.unsharded_accumulated_grad is not None


def _give_all_a_gradient(parameters: list[Any]) -> None:
    """All get the same type: fp32 if any has a sum from earlier micro-batches, and else the type of the pass."""
    without_sum = [parameter for parameter in parameters if parameter.unsharded_accumulated_grad is None]
    for parameter in without_sum:
        whole = parameter.unsharded_param
        if whole.grad is None:
            whole.grad = torch.zeros_like(whole, dtype=whole.grad_dtype)
        # By torch 2.16 the sum is `grad` itself, and FSDP gives all one type.
        if len(without_sum) < len(parameters) and hasattr(parameter, "to_accumulated_grad_if_needed"):
            parameter.to_accumulated_grad_if_needed()


def pass_on_plain_arguments(unit: Any) -> None:
    """torch 2.11 hands a unit copies of its dicts and lists, so what a block notes in one for a later block is lost."""
    group = _parameter_group(unit)
    if group is None:
        return
    hook_into = group._register_post_backward_hook

    def choose(given: Any, hooked: Any) -> Any:
        is_plain = isinstance(given, dict | list) and not tree_any_only(torch.Tensor, lambda t: t.requires_grad, given)
        return given if is_plain else hooked

    def hook_into_tensors(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        hooked_args, hooked_kwargs = hook_into(args, kwargs)
        return tuple(map(choose, args, hooked_args)), {key: choose(kwargs[key], hooked_kwargs[key]) for key in kwargs}

    group._register_post_backward_hook = hook_into_tensors


def gather_uncast(unit: Any, parameters: list[Tensor]) -> None:
    """These sharded parameters keep their type in a pass. FSDP's own setting is for a whole unit."""
    for each in _parameter_group(unit).fsdp_params if parameters else ():
        if any(each.sharded_param is parameter for parameter in parameters):
            each.init_dtype_attrs = partial(_without_cast, each.init_dtype_attrs)


def _without_cast(init_dtype_attrs: Callable[[Any], None], policy: Any) -> None:
    init_dtype_attrs(replace(policy, param_dtype=None))


def drop_unused_gather(unit: Any) -> None:
    """Frees what was prefetched for a unit that then did not run. FSDP does that only at the end of a backward."""
    if _parameter_group(unit)._all_gather_result is not None:
        unit.unshard()
        unit.reshard()


def remove_state_dict_hooks(unit: Any) -> None:
    """They would put the shards back for a state dict, and do so on the calling rank alone."""
    group = _parameter_group(unit)
    if group is None:
        return
    for hook in (
        *group._module_to_pre_save_state_dict_hook_handle.values(),
        *group._module_to_pre_load_state_dict_hook_handle.values(),
        *(parameter._post_load_hook_handle for parameter in group.fsdp_params),
    ):
        hook.remove()


def forward_hooks_of(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
