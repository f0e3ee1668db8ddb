"""All that Sennit does with FSDP's private names. `make test-versions` tries it on the oldest and newest torch."""

from typing import Any

import torch
from torch.utils._pytree import tree_any_only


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
        if parameter.unsharded_param.grad is None:
            parameter.unsharded_param.grad = torch.zeros_like(parameter.unsharded_param)
        if len(without_sum) < len(parameters):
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
