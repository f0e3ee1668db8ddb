"""Packed stacks: their values, and training with them."""

import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import sennit
from collective_order import replay
from families import MOE, awkward_batches, deep, ragged_batch, tiny_model
from harness import on_ranks
from parity import SCHEDULES, TOLERANCE, train_engine, train_on_stand_in, train_reference
from quantized_cases import adapted, rounded
from sennit.core.layout import divisors
from sennit.kernels.dequantize.formats import QuantFormat, QuantizedStack
from sennit.kernels.dequantize.stacks import with_bitsandbytes
from sennit.kernels.experts import grouped_mm
from sennit.kernels.experts.grouped import GroupedBackend
from shipped import write_release
from stand_in import StandIn

BITSANDBYTES = Path(__file__).parents[2] / ".venv-bitsandbytes"


@given(st.sampled_from(["nf4", "int8"]), st.integers(1, 5), st.sampled_from([1, 7, 64, 65, 128, 200]), st.booleans())
def test_a_value_goes_to_the_nearest_level(format, rows, columns, transposed):
    values = torch.randn(3, rows, columns, generator=torch.Generator().manual_seed(columns))
    values[1, 0] = 0
    quant_format = QuantFormat(format, rows, columns, transposed)
    stack = QuantizedStack(torch.empty(3, quant_format.nbytes, dtype=torch.uint8), quant_format)
    stack[(slice(3),)] = values.mT if transposed else values
    torch.testing.assert_close((stack.mT if transposed else stack)[:], rounded(values, format), rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("format", "block"), [("nf4", 64), ("mxfp4", 32), ("int4", 96)])
def test_the_fused_kernel_gives_the_references_bits(format, block, dtype):
    quant_format, codes = QuantFormat(format, 9, 192, block=block), torch.randint(256, (2, 9, 96), dtype=torch.uint8)
    scales = torch.rand(2, 9, 192 // block)
    assert quant_format.dequantize(codes, scales, dtype).equal(
        quant_format.reference_dequantize(codes, scales).to(dtype)
    )


def test_nf4_is_bitsandbytes_format():
    assert BITSANDBYTES.is_dir(), "`make test` installs it."
    on_ranks(compare_with_bitsandbytes, 1)


def compare_with_bitsandbytes():
    sys.path.append(str(BITSANDBYTES))
    sys.modules["kernels"] = None  # Otherwise it would fetch a kernel from the Hub.
    from bitsandbytes import functional

    quant_format, values = QuantFormat("nf4", 8, 128), torch.randn(8, 128, generator=torch.Generator().manual_seed(0))
    (codes, scales), (theirs, state) = quant_format.quantize(values), functional.quantize_4bit(values, quant_type="nf4")
    assert codes.flatten().equal(theirs.flatten()) and scales.flatten().equal(state.absmax)
    stack = QuantizedStack(torch.empty(2, quant_format.nbytes, dtype=torch.uint8), quant_format)
    stack[(slice(2),)] = torch.stack([values, -2 * values])
    assert with_bitsandbytes(stack).equal(stack[:])


@st.composite
def layouts(draw):
    pp, tp, dp = draw(st.sampled_from([(1, 1, 4), (2, 1, 2), (1, 2, 2), (2, 2, 1), (1, 1, 3), (1, 1, 1)]))
    options = {"pp": pp, "tp": tp, "ep": draw(st.sampled_from(divisors(dp * tp)[::-1])), "clip": 0.5}
    options |= {"zero": draw(st.sampled_from([3, 2, 1, 0])), "schedule": draw(st.sampled_from(SCHEDULES))}
    options |= {"quantize": draw(st.sampled_from(["nf4", "int8"])), "recompute": draw(st.booleans())}
    options |= {"rebalance_every": draw(st.sampled_from([1, None]))}
    options |= {"offload": draw(st.sampled_from([[], ["weights"], ["optimizer"]]))}
    return draw(st.sampled_from(list(MOE))), pp * tp * dp, options


def assert_equal_on_unpacked_values(drawn):
    family, ranks, options = drawn
    model, batches = deep(family, 2 * options["pp"]), awkward_batches()
    steps = on_ranks(train_engine, ranks, partial(adapted, model), batches, options)[0]
    reference.assert_equal_steps(steps, train_reference(partial(adapted, model, options["quantize"]), batches, options))


@pytest.mark.parametrize("examples", [2, pytest.param(25, marks=pytest.mark.slow)])
def test_drawn_layouts_equal_the_stock_model_on_the_unpacked_values(examples):
    settings(max_examples=examples, phases=["generate"])(given(layouts())(assert_equal_on_unpacked_values))()


def frozen_experts_in_a_pass(options):
    model, seen = adapted(partial(tiny_model, "mixtral")), []

    def noting(backend, hidden, choices, stacks, spec, forward=GroupedBackend.forward):
        seen.append(stacks.down.experts.view(torch.uint8).cpu())
        return forward(backend, hidden, choices, stacks, spec)

    with StandIn(), mock.patch.object(GroupedBackend, "forward", noting):
        engine = sennit.parallelize(model, reference.sgd(model), precision="bf16", quantize="int8", **options)
        engine.step(ragged_batch(2, 5))
    return seen[0]


def test_codes_that_read_as_nan_are_gathered_unchanged():
    """CUDA's multi-tensor copy, which FSDP gathers with, gives every 16-bit NaN the same bits."""
    whole, gathered = (on_ranks(frozen_experts_in_a_pass, 2, {"zero": zero})[0] for zero in (0, 3))
    assert whole.view(torch.bfloat16).isnan().any() and gathered.equal(whole)


def three_experts_at_a_time(*job):
    with mock.patch.object(grouped_mm, "DEQUANTIZED_ELEMENTS", 3 * 32 * 48):
        return train_on_stand_in(*job)


def test_the_grouped_path_unpacks_a_few_experts_at_a_time():
    model, batches = partial(tiny_model, "gpt_oss", num_experts_per_tok=8), [ragged_batch(4, 12, 1)]
    options = {"precision": "bf16", "quantize": "nf4", "zero": 3}
    steps, collectives = zip(
        *on_ranks(three_experts_at_a_time, 2, partial(adapted, model), batches, options), strict=True
    )
    expected = train_reference(partial(adapted, model, "nf4"), batches, options)
    reference.assert_equal_steps(steps[0], expected, TOLERANCE["bf16"], 0.02)
    assert replay(collectives)


@pytest.mark.parametrize(
    ("release", "quantize", "format"),
    [
        ("gpt-oss", None, "mxfp4"),
        ("Qwen3-MoE FP8", "nf4", "nf4"),
        ("Kimi-K2.5", "int8", "int4"),
        ("DeepSeek-V3", None, "fp8"),
        ("Llama-4", "int8", "int8"),
    ],
)
@pytest.mark.sweep(2)
def test_a_frozen_stack_stays_as_it_ships_unless_fewer_bits_are_asked_for(release, quantize, format, tmp_path):
    stock, model = write_release(release, tmp_path), sennit.open_model(tmp_path)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(".experts." not in name)
    engine = sennit.parallelize(model, reference.sgd(model), quantize=quantize)
    packed, wholes = [each for each in engine.rank_state.weights if each.quant_format], engine.full_parameters()
    assert packed and {weight.quant_format.format for weight in packed} == {format}
    for weight in packed:
        expected = stock.get_parameter(weight.name).detach()
        if format == quantize:
            expected = rounded(expected.mT, format).mT if release == "Llama-4" else rounded(expected, format)
        torch.testing.assert_close(wholes[weight.name], expected, rtol=1e-6, atol=0)
        assert weight.installed.nbytes < expected.numel() * (weight.quant_format.bits + 3) / 8


@pytest.mark.parametrize(("family", "message"), [("mixtral", "Train adapters"), ("llama", "has none")])
def test_quantize_needs_frozen_experts(family, message):
    model = tiny_model(family)
    with pytest.raises(sennit.ModelError, match=message):
        sennit.parallelize(model, reference.sgd(model), quantize="nf4")


def test_verify_checks_against_the_unpacked_values():
    assert sennit.verify(tiny_model("mixtral").config, nproc=2, ep=2, quantize="nf4", offload=["weights"])
