"""The CUDA path. `make test-gpu` runs these on a machine that has a GPU."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import reference
import sennit
from families import BALANCED, MOE, WITH_BALANCE_LOSS, awkward_batches, ragged_batch, tiny_model
from kernel_cases import ACTIVATIONS, make_case, run_case
from parity import train_engine, train_reference
from sennit.kernels import grouped
from sennit.kernels.experts import fused_experts
from sennit.kernels.reference import reference_experts
from test_precision import TOLERANCE

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize(("tokens", "experts"), [(3, 16), (1000, 5)])
def test_grouped_products_equal_the_reference(tokens, experts, kind, transposed):
    choices, tensors, *rest = make_case(tokens, experts, 3, kind, transposed, biased=transposed, hidden=64, width=48)
    case = (choices, [tensor.bfloat16().float() for tensor in tensors], *rest)
    with mock.patch.object(grouped, "forward", wraps=grouped.forward) as path:
        got = run_case(fused_experts, case, "cuda", torch.bfloat16)
    assert path.called
    # A clamp's derivative jumps, so a rounded input can change it whole.
    reference.assert_equal_tensors(got, run_case(reference_experts, case), 0.1 if kind == "interleaved" else 0.02)
    assert not got["up"][[expert for expert in range(experts) if expert not in choices]].any()


@pytest.mark.parametrize("family", MOE)
def test_fp32_equals_one_process(family):
    model, options = partial(tiny_model, family, **BALANCED if family in WITH_BALANCE_LOSS else {}), {"clip": 0.5}
    steps = train_engine(model, awkward_batches(), options | {"recompute": True})
    reference.assert_equal_steps(steps, train_reference(model, awkward_batches(), options))


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_low_precision_stays_within_rounding(family, precision):
    model, batches = partial(tiny_model, family, num_experts_per_tok=8), [ragged_batch(9, 12, seed) for seed in (1, 2)]
    options = {"precision": precision, "micro_batch": 2}
    steps = train_engine(model, batches, options)
    reference.assert_equal_steps(steps, train_reference(model, batches, options), TOLERANCE[precision], floor=0.02)


def test_an_opened_model_learns_and_exports(tmp_path):
    tiny_model("qwen3_moe").save_pretrained(tmp_path / "in")
    model = sennit.open_model(tmp_path / "in")
    engine = sennit.parallelize(model, torch.optim.AdamW(model.parameters(), lr=1e-2), precision="bf16", clip=1.0)
    losses = [engine.step(ragged_batch(4, 12)).loss for _ in range(20)]
    engine.export(tmp_path / "out")
    assert engine.device.type == "cuda" and losses[-1] < losses[0] / 2
    exported = type(model).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(dict(exported.named_parameters()), engine.full_parameters(), rtol=0, atol=0)


SHARED_GPU_LAYOUTS = [
    {"ep": 2, "zero": 0},
    {"ep": 4, "zero": 1},
    {"ep": 2, "zero": 3, "recompute": True},
    {"ep": 2, "zero": 2, "precision": "bf16"},
    {"ep": 4, "zero": 1, "precision": "bf16"},
]


def share_one_gpu(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=4)
    with mock.patch("sennit.world._choose_device", return_value=torch.device("cuda", 0)):
        for options in SHARED_GPU_LAYOUTS:
            is_exact = "precision" not in options
            model = partial(tiny_model, "mixtral", **BALANCED if is_exact else {"num_experts_per_tok": 8})
            expected = train_reference(model, awkward_batches(), options)
            bounds = () if is_exact else (TOLERANCE["bf16"], 0.02)
            reference.assert_equal_steps(train_engine(model, awkward_batches(), options), expected, *bounds)


def test_four_ranks_on_one_gpu_equal_one_process(tmp_path):
    """NCCL wants a GPU for each rank, so these ranks talk through gloo."""
    torch.multiprocessing.spawn(share_one_gpu, (tmp_path / "store",), nprocs=4)
