"""ep, tp, pp and ZeRO on all ranks."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from gpu_ranks import RANKS, REHEARSING, needs_even_ranks, on_gpus, on_one_gpu

import reference
from families import BALANCED, awkward_batches, ragged_batch, tiny_model
from parity import train_engine, train_reference
from sennit.options import Options
from sennit.verification.compare import Trial, run_trial

pytestmark = pytest.mark.gpu

MODEL = partial(tiny_model, "mixtral", num_hidden_layers=4, tie_word_embeddings=True, **BALANCED)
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


def check_layouts(layouts):
    """In fp32 against one process on the CPU, and in bf16 as `sennit verify` does."""
    for options in layouts:
        try:
            steps = train_engine(MODEL, awkward_batches(), options | {"clip": 0.5})
            reference.assert_equal_steps(steps, train_reference(MODEL, awkward_batches(), {"clip": 0.5}))
            settings = Options(precision="bf16", clip=0.5, **options)
            verdict = run_trial(Trial("", MODEL, MODEL, [ragged_batch(2 * RANKS + 1, 9)], settings, {}))
            assert verdict, str(verdict)
        except Exception as error:
            error.add_note(f"With {options}: {str(error)[:200]!r}")
            raise
    return verdict.checks[0]


@pytest.mark.parametrize("kind", KINDS)
def test_equal_to_one_process(kind):
    assert "the CPU" not in on_gpus(check_layouts, LAYOUTS[kind])[0]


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
        on_one_gpu(check_layouts, [LAYOUTS["zero"][3], LAYOUTS["pp"][1], *LAYOUTS["all"]])
