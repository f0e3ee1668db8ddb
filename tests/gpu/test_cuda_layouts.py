"""ep, tp, pp and ZeRO on all ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from gpu_ranks import RANKS, REHEARSING, needs_even_ranks, on_gpus, on_one_gpu

import reference
import sennit
from families import BALANCED, ragged_batch, tiny_model
from parity import TOLERANCE, record, train_reference

pytestmark = pytest.mark.gpu

BATCHES = [ragged_batch(RANKS + 1, 9), ragged_batch(1, 6, seed=1)]
SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero-bubble"]
LAYOUTS = {
    "zero": [{"zero": zero} for zero in range(4)],
    "ep": [{"ep": RANKS, "zero": 3, "recompute": True}, {"ep": RANKS, "rebalance_every": 1}],
    "tp": [{"tp": 2}, {"tp": 2, "ep": 2, "zero": 3}],
    "pp": [{"pp": 2, "schedule": name, "ep": RANKS // 2, "zero": zero} for zero, name in enumerate(SCHEDULES)],
    "all": [{"ep": 2, "tp": 2, "pp": 2, "zero": 2, "recompute": True}],
}
KINDS = [
    "zero",
    "ep",
    *(pytest.param(kind, marks=needs_even_ranks) for kind in ("tp", "pp")),
    pytest.param(
        "all", marks=pytest.mark.skipif(RANKS % 4 > 0, reason=f"tp=2 with pp=2 does not divide {RANKS} ranks")
    ),
]


def train_each(cases):
    results = []
    for make_model, options in cases:
        model = make_model()
        engine = sennit.parallelize(model, reference.sgd(model), **options)
        results.append((engine.device.type, record(engine, BATCHES)))
    return results


def check_layouts(start, layouts, device):
    """In fp32 and in bf16, against one process on the CPU."""
    cases = []
    for layout in layouts:
        model = partial(tiny_model, "mixtral", num_hidden_layers=4 if layout.get("schedule") == "interleaved" else 2)
        options = layout | {"clip": 0.5, "micro_batch": 1}
        cases.append((partial(model, tie_word_embeddings=True, **BALANCED), options))
        # Every token uses all experts, so that no rounding can flip a choice.
        cases.append((partial(model, num_experts_per_tok=8), options | {"precision": "bf16"}))
    for (model, options), (used, steps) in zip(cases, start(train_each, cases)[0], strict=True):
        assert used == device
        bounds = (TOLERANCE["bf16"], 0.02) if "precision" in options else ()
        try:
            reference.assert_equal_steps(steps, train_reference(model, BATCHES, options), *bounds)
        except AssertionError as error:
            raise AssertionError(f"With {options}: {error}") from error


@pytest.mark.parametrize("kind", KINDS)
def test_equal_to_one_process(kind):
    check_layouts(on_gpus, LAYOUTS[kind], "cuda")


def gather_and_scatter_as_fsdp_does_on_cuda():
    gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
    scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
    whole, part = torch.empty(RANKS), torch.empty(1)
    gather(whole, torch.tensor([float(dist.get_rank())]), group=dist.group.WORLD, async_op=True).wait()
    scatter(output=part, input=whole, group=dist.group.WORLD, op=dist.ReduceOp.SUM, async_op=False)
    return part.item()


if REHEARSING:

    def test_the_staging_that_ranks_on_one_gpu_use():
        assert on_one_gpu(gather_and_scatter_as_fsdp_does_on_cuda) == [rank * RANKS for rank in range(RANKS)]
        check_layouts(on_one_gpu, [LAYOUTS["pp"][1], *LAYOUTS["all"]], "cpu")
