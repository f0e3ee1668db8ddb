"""At real models' widths, each Triton candidate compiles for real cards, spills no register and fits shared memory."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

from sennit.kernels.cross_entropy.operation import CrossEntropy
from sennit.kernels.dequantize.formats import QuantFormat
from sennit.kernels.dispatch.operation import Dispatch
from sennit.kernels.experts.activation import Gate
from sennit.kernels.experts.operation import Experts
from sennit.kernels.lean_adamw.operation import LeanUpdate
from sennit.kernels.norm.operation import RMSNorm
from sennit.kernels.rope.operation import Rope
from sennit.kernels.table import Gpu
from triton_builds import build_launches
from triton_cases import needs_triton

BF16 = torch.bfloat16
SHARED_KIB = {(9, 0): 227, (8, 0): 163, (8, 9): 99, (10, 0): 227}
QWEN = Experts(BF16, 16, hidden=2048, first=1536, width=768, k=8, gate=Gate())
GPT_OSS = Experts(BF16, 32, 2880, 5760, 2880, k=4, gate=Gate(True, 1.702, 7.0), transposed=True, biased=True)


def quantized(experts, format, **settings):
    shapes = (experts.first, experts.hidden), (experts.hidden, experts.width)
    quant_formats = tuple(QuantFormat(format, *shape, experts.transposed, **settings) for shape in shapes)
    return replace(experts, trains=False, ranks=(8, 8), quant_formats=quant_formats)


OPERATIONS = {
    "experts": QWEN,
    "norm": RMSNorm(BF16, 2048, 1e-6),
    "RoPE": Rope(BF16, 128, 64, 128),
    "cross-entropy": CrossEntropy(BF16, 151_936),
    "dispatch": Dispatch(BF16, 2048, 8, 8),
    "LeanAdamW": LeanUpdate(torch.float32),
    "NF4": quantized(QWEN, "nf4"),
    "LoRA": replace(QWEN, trains=False, ranks=(4, 4)),
    "gpt-oss": GPT_OSS,
    "MXFP4": quantized(GPT_OSS, "mxfp4", block=32, scale_type="float8_e8m0fnu"),
    "INT4": quantized(QWEN, "int4", block=32, scale_type="bfloat16"),
    "FP8": quantized(QWEN, "fp8", block=128),
    "int8": quantized(QWEN, "int8"),
    "experts in fp32": replace(QWEN, dtype=torch.float32),
    "a head's norm": RMSNorm(BF16, 128, 1e-6, 1.0),
    "a wide norm": RMSNorm(BF16, 7168, 1e-6),
    "partial RoPE": Rope(BF16, 256, 32, 64),
    "an odd vocabulary": CrossEntropy(BF16, 49_155, biased=True),
}
QUICK = 6
"""These first operations are quick with their first candidate, each on one of the cards."""


def builds():
    for place, (title, operation) in enumerate(OPERATIONS.items()):
        for card, capability in enumerate(SHARED_KIB):
            names = [each.name for each in operation.candidates(Gpu("", capability)) if each.source == "triton"]
            for name in names:
                is_quick = place < QUICK and card == place % len(SHARED_KIB) and name == names[0]
                label = f"{title}, {name}, sm_{capability[0]}{capability[1]}"
                yield pytest.param(operation, name, capability, id=label, marks=() if is_quick else pytest.mark.slow)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Triton decides when it is imported whether it interprets, so this takes a fresh process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path_factory.mktemp("triton"))):
            pool.submit(int).result()
        yield lambda *call: pool.submit(*call).result(timeout=600)


@needs_triton
@pytest.mark.parametrize(("operation", "name", "capability"), list(builds()))
def test_compiles_with_no_spill(build, operation, name, capability):
    built = build(build_launches, operation, name, capability)
    assert built
    for each in built:
        assert not each.spilled_bytes and not each.uses_atomics, each
        assert each.shared_bytes <= SHARED_KIB[capability] * 1024, each
        assert each.uses_tensor_cores == (each.kernel in ("matmul", "add_gradient") and operation.dtype == BF16), each
