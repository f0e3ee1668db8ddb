"""Allocates a rank's weights, and says when their gradients are reduced. The four ZeRO stages are settings of FSDP.

FSDP works on units. A unit is a module whose sharded weights are all-gathered before it runs, and whose gradients are
reduce-scattered after its backward: each layer's experts, each block, and a root for the rest. A weight that has no
replicas, or that sharding would save nothing on, stays out of FSDP.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from sennit.core.host_link import HostLink
from sennit.core.torch_private import (
    gather_uncast,
    pass_on_plain_arguments,
    reduce_unused_weights_as_zeros,
    remove_state_dict_hooks,
)
from sennit.core.weights import Weight, weights_in
from sennit.core.world import Group, World
from sennit.parallel.zero.cpu.gloo import GlooCollectives
from sennit.parallel.zero.paging import Pager
from sennit.parallel.zero.plan import ZeroPlan, master_dtype, stored_shape
from sennit.parallel.zero.prefetch import Prefetcher
from sennit.parallel.zero.stores import LocalStore, OffloadedStore, ShardedStore, Store


class Root(nn.Module):
    """Stands above the model, so that FSDP sees a whole pass, loss included, as one forward."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.is_running = False

    def forward(self, run: Callable[[], Any]) -> Any:
        self.is_running = True
        try:
            return run()
        finally:
            self.is_running = False


class HeadGate(nn.Module):
    """Makes the head a unit of its own, whose gradient is reduced while the rest of backward runs.

    FSDP cannot hook into the head itself, since its lazy logits have no values to hook into. So the hidden states pass
    through here on their way into it.
    """

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.head = head
        head.register_forward_pre_hook(self._pass_through)

    def _pass_through(self, _head: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return self(*inputs[:1]), *inputs[1:]

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden.clone()


class Storage:
    def __init__(
        self,
        weights: Sequence[Weight],
        units: Sequence[tuple[nn.Module, Group]],
        blocks: Sequence[nn.Module],
        world: World,
        plan: ZeroPlan,
    ) -> None:
        """Each unit is gathered and reduced as one, over its group. Inner units come first, and the root last."""
        self.stores: dict[Weight, Store] = {}
        self._plan = plan
        self._dtype = plan.dtype
        self._device = world.device
        stage = plan.stage
        self.link = HostLink(world.device) if plan.offload else None
        self._units: list[Any] = []
        # ZeRO 0 is FSDP that replicates over the ranks, and shards over a group of one.
        self._alone = None
        if stage == 0 and world.size > 1:
            self._alone = world.split([[rank] for rank in range(world.size)], True)
        self._is_summed = self.stays_gathered = False
        self._gloo = GlooCollectives(plan.reduces_every_backward) if world.device.type == "cpu" else None
        held = [weight for weight in weights if weight.held]
        waiting = [weight for weight in held if weight.gathered_shape is not None]
        for weight in held:
            if weight.gathered_shape is None:
                self._keep_local(weight)
        for module, group in units:
            mine = [weight for weight in weights_in(module, waiting) if weight.replicas is group]
            # A module that several blocks share has to be whole for all of them.
            mine = [weight for weight in mine if len(weight.names) == 1 or module is units[-1][0]]
            # FSDP wants one root above all units, even a root with no weights of its own.
            if mine or (self._units and module is units[-1][0]):
                self._shard(module, mine, group if mine else self._last_group)
                waiting = [weight for weight in waiting if weight not in self.stores]
        assert not waiting
        if stage > 0 and self._units:
            Prefetcher(units)
        self.trainable = [self.stores[weight] for weight in held if weight.trainable]
        paged: dict[Weight, Any] = {weight: self.stores[weight] for weight in held if weight.is_paged}
        by_block = {block: [paged[weight] for weight in weights_in(block, list(paged))] for block in blocks}
        self._pager = Pager({block: stores for block, stores in by_block.items() if stores})

    def _keep_local(self, weight: Weight) -> None:
        if self.link and (weight.is_on_host or weight.is_paged):
            self.stores[weight] = OffloadedStore(weight, self.link, self._dtype)
        else:
            self.stores[weight] = LocalStore(weight, self._device, self._dtype)

    def _shard(self, module: nn.Module, weights: list[Weight], group: Group) -> None:
        # Only this unit is ever whole, and only until FSDP has cut it.
        for weight in weights:
            shape = stored_shape(weight, weight.gathered_shape or torch.Size())
            weight.install(torch.empty(shape, dtype=master_dtype(weight, self._dtype), device=self._device))
        is_on_host = "optimizer" in self._plan.offload
        fully_shard(
            [module],  # In a list, because torch 2.11 refuses a bare ModuleList, even one with a forward.
            mesh=self._mesh(group),
            reshard_after_forward=self._plan.frees_after_use,
            offload_policy=CPUOffloadPolicy(self._device.type == "cuda") if is_on_host else OffloadPolicy(),
            mp_policy=MixedPrecisionPolicy(self._dtype, torch.float32, cast_forward_inputs=False),
            ignored_params=set(module.parameters()) - {weight.installed for weight in weights},  # type: ignore[operator]
        )
        unit: Any = module
        # The loss is already divided by the whole batch's count. After that, gradients are only summed.
        unit.set_gradient_divide_factor(1)
        unit.set_force_sum_reduction_for_comms(True)
        reduce_unused_weights_as_zeros(unit, self._plan.reduces_every_backward)
        pass_on_plain_arguments(unit)
        gather_uncast(unit, [weight.installed for weight in weights if weight.quant_format])
        self._units.append(unit)
        self._last_group = group
        stores = [ShardedStore(weight) for weight in weights]
        self.stores |= {store.weight: store for store in stores}
        if self._gloo:
            self._gloo.serve(unit, has_gradient=lambda: any(store.has_sum for store in stores))

        def watch_once(*_: object) -> None:
            for store in stores:
                store.watch_gathered()
            hook.remove()

        hook = module.register_forward_pre_hook(watch_once)

    def _mesh(self, group: Group) -> DeviceMesh:
        if self._alone is None:
            return DeviceMesh.from_group(group.handle, self._device.type)
        ranks = torch.tensor(dist.get_process_group_ranks(group.handle))[:, None]
        handles = [group.handle, self._alone.handle]
        return DeviceMesh.from_group(handles, self._device.type, ranks, mesh_dim_names=("replicate", "shard"))

    def _wait_for_reductions(self) -> None:
        """On a GPU the streams see to that."""
        if self._gloo:
            self._gloo.finish()

    def before_backward(self, is_last: bool) -> None:
        """`is_last` is for the last backward before gradients are read."""
        self._wait_for_reductions()
        if self._is_summed:
            self._is_summed = False
            # More is about to be added to gradients that are sums already. Leave each sum on one rank.
            for store in self.trainable:
                if any(group.index for group in store.weight.summed_over):
                    store.gradient().zero_()
        for unit in self._units:
            unit.set_requires_gradient_sync(is_last or self._plan.reduces_every_backward, recurse=False)
            frees = (is_last and not self.stays_gathered) or self._plan.frees_after_use
            unit.set_reshard_after_backward(frees, recurse=False)

    def finish_sums(self) -> None:
        """Completes the gradients that FSDP does not: afterwards each rank's part is the whole batch's."""
        self._wait_for_reductions()
        if self._is_summed:
            return
        self._is_summed = True
        for store in self.trainable:
            for group in store.weight.summed_over:
                # NCCL takes no host memory. Where the sum is on the device already, neither copy does anything.
                store.gradient().copy_(group.all_reduce(store.gradient().to(self._device)))

    def release_gathered(self) -> None:
        self._pager.evict()
        for unit in self._units:
            unit.reshard()

    def refresh(self) -> None:
        """Makes the model see the master values."""
        self.release_gathered()
        for store in self.stores.values():
            store.refresh()
        if self.stays_gathered:
            self.gather()

    def gather(self) -> None:
        for unit in self._units:
            unit.unshard()

    def keep_gathered(self) -> None:
        """From now on the model shows whole, plain parameters between passes too. For stages below 3."""
        self.stays_gathered = True
        self.gather()
        for unit in self._units:
            remove_state_dict_hooks(unit)

    def clear_gradients(self) -> None:
        self._wait_for_reductions()
        self._is_summed = False
        for store in self.trainable:
            store.clear()
