"""Each Triton kernel equals its reference, in Triton's interpreter."""

from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kernel_cases import ACTIVATIONS
from sennit.kernels.cross_entropy.operation import CrossEntropy
from sennit.kernels.dequantize.formats import QuantFormat
from sennit.kernels.dispatch.operation import Dispatch
from sennit.kernels.experts.activation import Gate
from sennit.kernels.experts.operation import Experts
from sennit.kernels.lean_adamw.operation import LeanUpdate
from sennit.kernels.norm.operation import RMSNorm
from sennit.kernels.rope.operation import Rope
from triton_cases import (
    GEMM_LAYERS,
    LAYERS,
    check_dequantize,
    check_layer,
    check_main_grads,
    check_operation,
    needs_triton,
)

pytestmark = needs_triton
# The interpreter does not round to bf16 as a GPU does.
DTYPES = [torch.float32, torch.float16]
dtypes = st.sampled_from(DTYPES)
FORMATS = {
    "nf4": partial(QuantFormat, "nf4"),
    "int8": partial(QuantFormat, "int8"),
    "mxfp4": partial(QuantFormat, "mxfp4", block=32, scale_type="float8_e8m0fnu"),
    "int4": partial(QuantFormat, "int4", block=24, scale_type="bfloat16"),
    "int4 by row": partial(QuantFormat, "int4", block=2**31, scale_type="float16"),
    "fp8": partial(QuantFormat, "fp8", block=128),
}


@pytest.mark.parametrize("name", LAYERS)
def test_the_steps_around_grouped_mm(name):
    for dtype, knows_routed in zip(DTYPES, (False, True), strict=True):
        check_layer(LAYERS[name], dtype, "cpu", knows_routed, "torch")


@pytest.mark.parametrize("knows_routed", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", GEMM_LAYERS)
@pytest.mark.sweep(3)
def test_the_grouped_gemms(name, dtype, knows_routed):
    check_layer(GEMM_LAYERS[name], dtype, "cpu", knows_routed, "triton")


@st.composite
def layers(draw):
    sizes = {"tokens": draw(st.integers(1, 40)), "experts": draw(st.integers(1, 4)), "k": draw(st.integers(1, 3))}
    sizes |= {"hidden": draw(st.integers(2, 70)), "width": draw(st.integers(2, 70)), "strays": draw(st.integers(0, 2))}
    sizes |= {"kind": draw(st.sampled_from(list(ACTIVATIONS))), "transposed": draw(st.booleans())}
    rank = draw(st.sampled_from([0, 0, 4, 17]))
    return sizes | {"rank": rank, "biased": bool(rank) or draw(st.booleans())}


@settings(max_examples=8)
@given(layers(), st.booleans())
def test_the_grouped_gemms_on_drawn_layers(sizes, knows_routed):
    check_layer(sizes, torch.float32, "cpu", knows_routed, "triton")


def test_the_gemms_sum_into_the_main_gradient():
    check_main_grads(torch.float16, "cpu")


@pytest.mark.parametrize("name", FORMATS)
@settings(max_examples=6)
@given(st.integers(1, 40), st.integers(1, 300), st.booleans(), dtypes)
def test_dequantizing_gives_the_references_bits(name, rows, columns, transposed, dtype):
    check_dequantize(FORMATS[name](rows, columns, transposed), dtype, "cpu")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.sweep(3)
def test_the_gemms_dequantize_as_they_read(name, dtype):
    is_gpt_oss = name == "mxfp4"
    quant_formats = FORMATS[name](80, 72, is_gpt_oss), FORMATS[name](72, 40, is_gpt_oss)
    gate = Gate(True, 1.702, 7.0) if is_gpt_oss else Gate()
    check_operation(Experts(dtype, 2, 72, 80, 40, 2, gate, False, is_gpt_oss, is_gpt_oss, (4, 0), quant_formats))


@settings(max_examples=8)
@given(dtypes, st.integers(8, 2100), st.sampled_from([0.0, 1.0]), st.booleans())
def test_rms_norm(dtype, width, offset, trains):
    check_operation(RMSNorm(dtype, width, 0.01, offset, trains), "triton", "cpu", 5)


@settings(max_examples=8)
@given(dtypes, st.integers(1, 40), st.integers(0, 50), st.integers(1, 2))
def test_rope(dtype, pairs, unturned, halves):
    check_operation(Rope(dtype, 2 * pairs + unturned, pairs, halves * pairs))


@settings(max_examples=8)
@given(dtypes, st.integers(2, 9000), st.booleans())
def test_cross_entropy(dtype, vocabulary, biased):
    check_operation(CrossEntropy(dtype, vocabulary, biased))


@settings(max_examples=6)
@given(dtypes, st.integers(1, 300), st.integers(1, 9), st.integers(2, 5))
def test_dispatch(dtype, hidden, k, ranks):
    check_operation(Dispatch(dtype, hidden, k, ranks))


@settings(max_examples=3)
@given(st.integers(1, 9))
def test_lean_adamw_gives_the_references_bits(rows):
    check_operation(LeanUpdate(torch.float32), "triton", "cpu", rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "operation", [CrossEntropy(torch.float32, 300, True), Rope(torch.bfloat16, 16, 6, 12)], ids=str
)
def test_inductors_candidates(operation):
    check_operation(operation, "inductor")
