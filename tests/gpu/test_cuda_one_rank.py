"""The grouped products and whole steps, in one process on one GPU."""

from functools import partial
from unittest import mock

import pytest
import torch
from gpu_ranks import device_here

import reference
import sennit
from families import BALANCED, MOE, WITH_BALANCE_LOSS, awkward_batches, ragged_batch, tiny_model
from kernel_cases import ACTIVATIONS, make_case, run_case
from parity import TOLERANCE, train_engine, train_reference
from sennit.kernels.experts.function import fused_experts
from sennit.kernels.experts.grouped import GroupedBackend
from sennit.kernels.experts.reference import reference_experts
from trees import tree_batch

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def device():
    with device_here():
        yield


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize(("tokens", "experts"), [(3, 16), (1000, 5)])
def test_grouped_products_equal_the_reference(tokens, experts, kind, transposed):
    choices, tensors, *rest = make_case(tokens, experts, 3, kind, transposed, biased=transposed, hidden=64, width=48)
    case = (choices, [tensor.bfloat16().float() for tensor in tensors], *rest)
    with mock.patch.object(GroupedBackend, "forward", autospec=True, side_effect=GroupedBackend.forward) as path:
        got = run_case(fused_experts, case, "cuda", torch.bfloat16)
    assert path.called or torch.cuda.get_device_capability() < (8, 0)
    # A clamp's derivative jumps, so a rounded input can change it whole.
    tolerance = 0.1 if kind in ("interleaved", "clamped") else 0.02
    reference.assert_equal_tensors(got, run_case(reference_experts, case), tolerance)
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


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_shared_prefixes_give_the_log_probabilities_of_the_rows_alone(family, window):
    results = []
    for shares in (True, False):
        model = tiny_model(family, **{"sliding_window": window} if window else {})
        engine = sennit.parallelize(model, None, precision="bf16", kernels="torch", share_prefixes=shares)
        assert (engine.evaluate(tree_batch(0)).shared_tokens > 0) == shares
        results.append(engine.log_probs(tree_batch(0)))
    assert (results[0] - results[1]).norm() < 0.02 * results[1].norm()
