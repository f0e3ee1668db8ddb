"""The CUDA path, as far as it can be tested without a GPU."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import sennit
from sennit.kernels.experts import grouped
from triton_cases import LAYERS, check_layer, check_steps

needs_triton = pytest.mark.skipif(find_spec("triton") is None, reason="Triton is made for Linux only")
# The interpreter does not round to bf16 as a GPU does.
DTYPES = [torch.float32, torch.float16]


def fresh_process(**environment):
    """Triton decides when it is imported whether it interprets."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        with mock.patch.dict(os.environ, environment):
            pool.submit(int).result()
        yield lambda *call: pool.submit(*call).result(timeout=120)


@pytest.fixture(scope="module")
def interpret():
    yield from fresh_process(TRITON_INTERPRET="1")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    yield from fresh_process(TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path_factory.mktemp("triton")))


@needs_triton
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_the_layer_equals_the_reference(interpret, name, dtype):
    for knows_routed in (False, True):
        interpret(check_layer, name, dtype, "cpu", knows_routed)


@needs_triton
@settings(max_examples=20)
@given(st.integers(1, 40), st.integers(1, 600), st.integers(1, 4), st.sampled_from(DTYPES))
def test_each_kernel_equals_its_pytorch_step(interpret, rows, width, k, dtype):
    interpret(check_steps, rows, width, k, dtype, "cpu")


def compile_for_sm_90(name, dtype):
    import triton
    from triton.backends.compiler import GPUTarget

    from sennit.kernels.experts import triton_kernels
    from sennit.kernels.experts.triton_steps import tiling

    kernel, constants = getattr(triton_kernels, name), {"K": 8, **tiling(776)}
    types = {"tokens": "*i64", "places": "*i64", "to_shares": "*fp32", "count": "i32"}
    types |= dict.fromkeys(constants, "constexpr")
    signature = {argument: types.get(argument, f"*{dtype}") for argument in kernel.arg_names}
    source = triton.compiler.ASTSource(
        kernel, signature, {key: constants[key] for key in constants if key in signature}
    )
    code = triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm
    return code["ttir"], code["ptx"], len(code["cubin"])


@needs_triton
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("name", ["gather", "combine", "gated_silu", "gated_silu_backward"])
def test_each_kernel_compiles_for_sm_90(build, name, dtype):
    ir, ptx, size = build(compile_for_sm_90, name, dtype)
    assert size > 0 and ".target sm_90" in ptx
    assert "tt.atomic" not in ir
    # A row times a width may pass 2**31.
    products = [line for line in ir.splitlines() if "arith.muli" in line and "tensor<" in line]
    assert products and all("xi64>" in line for line in products)


def test_triton_is_refused_without_cuda():
    model = torch.nn.Linear(2, 2)
    with pytest.raises(sennit.OptionError, match="kernels='triton' needs a CUDA GPU"):
        sennit.parallelize(model, reference.sgd(model), kernels="triton", precision="bf16")


@pytest.mark.parametrize(
    ("capability", "precision", "message"),
    [((7, 5), "bf16", "capability 8.0"), ((9, 0), "fp16", "only bf16, not fp16"), ((9, 0), "bf16", "needs Triton")],
)
def test_triton_is_refused_where_it_would_not_run(monkeypatch, capability, precision, message):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(grouped, "find_spec", lambda _: None)
    with pytest.raises(sennit.OptionError, match=message):
        grouped.require_triton(torch.device("cuda", 0), precision)
