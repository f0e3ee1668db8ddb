"""A simulation: one rank's step of DeepSeek-V3, in the plan's first layout for 1,024 ranks of 80 GiB.

The real engine runs, on PyTorch's fake process group and fake tensors. These have shapes and no values, so whatever the
engine would read from a value is supplied here: routing is even, and the gradient's norm is 1.

Run `python benchmarks/simulate.py`. It exits with 1 if the rank's state differs from the plan's by more than 1%.
"""

import argparse
import itertools
import sys
import time
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore

import sennit
from sennit.batching.agreement import CheckedBatch
from sennit.batching.batch import take_rows
from sennit.core.world import Group, World
from sennit.kernels.dispatch.rows import Itinerary
from sennit.kernels.experts.grouped import GroupedBackend
from sennit.options import Options
from sennit.parallel.expert.dispatchers.all_to_all import AllToAll
from sennit.parallel.expert.dispatchers.exchange import Exchange
from sennit.parallel.pipeline.schedule import Scheduler
from sennit.parallel.zero.apply import Storage
from sennit.plan.anatomy import Anatomy
from sennit.plan.listing import layout_flags
from sennit.plan.memory import PlannedStep
from sennit.plan.search import best_layouts
from sennit.plan.workload import Speeds, Workload

RANKS, BATCH, LENGTH = 1024, 4096, 2048


def even_dispatch(step: PlannedStep, homes: torch.Tensor, _: Any, group: Any, rows: Any, *__: Any, **___: Any) -> Any:
    arriving, routed = step.expert_rows(step.anatomy.blocks[-1].experts)
    sizes = [round(arriving / group.size)] * group.size
    sent, slots = homes.new_empty(sum(sizes)), homes.new_empty(sum(sizes), homes.shape[1], dtype=torch.int32)
    return [Exchange(group, rows, Itinerary(len(homes), sizes, sent, slots), sizes, round(routed))]


def within(context: Any, function: Any) -> Any:
    def run(*arguments: Any) -> Any:
        with context():
            return function(*arguments)

    return run


def stand_ins(step: PlannedStep, fake: FakeTensorMode) -> dict[str, Any]:
    """All that is replaced, by its path."""
    places, forward = itertools.count(), Scheduler._forward

    def sums(_: Any, _batches: Any, stats: torch.Tensor) -> tuple[list[Any], Any]:
        return [], mock.Mock(tolist=lambda: [1.0] * len(stats))

    return {
        # Weights get no memory, and no values.
        "sennit.parallel.zero.apply.Storage.__init__": within(lambda: fake, Storage.__init__),
        "sennit.parallel.zero.apply.Storage._mesh": within(unset_fake_temporarily, Storage._mesh),
        "sennit.files.loading.Loader.fill": lambda *_: None,
        # All other ranks agree with this one.
        "sennit.core.world.World.join": lambda: World(torch.device("cpu"), Group.of(None), Group.of(None)),
        "sennit.core.world.World.together": lambda _: nullcontext(),
        "sennit.core.world.World.gather_objects": lambda world, value: [value] * world.size,
        "sennit.batching.agreement.BatchChecker.check": lambda _, batch, local: CheckedBatch(
            batch, local, batch, take_rows(batch, 0, 1)
        ),
        "torch.distributed.pipelining.PipelineStage._warmup_backward_result": lambda *_, **__: torch.tensor([1]),
        # Numbers that the host would read from tensors.
        "sennit.parallel.expert.dispatchers.exchange.Exchange.plan": partial(even_dispatch, step),
        "sennit.parallel.pipeline.schedule.Scheduler._forward": lambda *received, place: forward(
            *received, place=next(places)
        ),
        "sennit.engine.documents.DocumentMode.documents_of": lambda *_, **__: None,
        "sennit.engine.pass_inputs.most_labels": lambda _: None,
        "sennit.engine.update._squared_norm": lambda _: 1.0,
        "sennit.engine.metrics.MetricsReducer.all_reduce": sums,
        # The experts take the path that they take on a GPU.
        "sennit.parallel.expert.dispatchers.OwnTokensStay": AllToAll,
        "sennit.kernels.experts.operation.LoopedBackend": GroupedBackend,
    }


def state_bytes(model: torch.nn.Module, optimizer: torch.optim.Optimizer, stored: set[str]) -> int:
    """The distinct storages of the weights, their gradients and AdamW's moments, and of the `stored` buffers."""
    masters = [master for group in optimizer.param_groups for master in group["params"]]
    tensors = [*model.parameters(), *masters, *(master.grad for master in masters if master.grad is not None)]
    tensors += [buffer for name, buffer in model.named_buffers() if name in stored]
    tensors += [value for state in optimizer.state.values() for value in state.values() if value.ndim]
    storages = [(each.to_local() if isinstance(each, DTensor) else each).untyped_storage() for each in tensors]
    return sum({storage._cdata: storage.nbytes() for storage in storages}.values())


def simulate(step: PlannedStep, config: Any, rank: int) -> int:
    """The state's bytes as the optimizer ends its step."""
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=step.task.ranks)
    fake, model, seen = FakeTensorMode(allow_non_fake_inputs=True), sennit.open_model(config), []
    optimizer = torch.optim.AdamW(model.parameters())
    stored = set(model.state_dict())
    optimizer.register_step_post_hook(lambda *_: seen.append(state_bytes(model, optimizer, stored)))
    with ExitStack() as patches:
        for path, stand_in in stand_ins(step, fake).items():
            patches.enter_context(mock.patch(path, stand_in))
        engine = sennit.parallelize(
            model, optimizer, count_fn=lambda batch: batch["labels"].numel(), **vars(step.options)
        )
        with fake:
            ids = torch.zeros(step.task.batch, step.task.seq_len, dtype=torch.int64)
            engine.step({"input_ids": ids, "labels": ids})
    return seen[0]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", type=int, default=1, help="the pipeline's stage, whose first rank is simulated")
    arguments = parser.parse_args()
    # This class's defaults are DeepSeek-V3's config. Fake tokens have no values, so no prefixes can be found in them.
    config, options = transformers.DeepseekV3Config(), Options(precision="bf16", share_prefixes=False)
    task = Workload(RANKS, 8, 80 * 2**30, BATCH, LENGTH, "cuda", Speeds.usual("cuda", "bf16"))
    (best,) = best_layouts(Anatomy(sennit.open_model(config), task, options, torch.bfloat16), task, options, 1)
    step, start = best.step, time.perf_counter()
    rank = step.layout.groups("pp")[0][arguments.stage]
    planned = sum(step.holding(piece).state for piece in step.anatomy.ranks(step.options)[arguments.stage])
    print(f"Rank {rank} of {RANKS:,}, with {layout_flags(best)}: {step.passes} micro-batches", flush=True)
    traced = simulate(step, config, rank)
    print(f"State: {traced:,} bytes traced, {planned:,} planned. It took {time.perf_counter() - start:.0f} seconds.")
    return int(abs(traced / planned - 1) > 0.01)


if __name__ == "__main__":
    sys.exit(main())
