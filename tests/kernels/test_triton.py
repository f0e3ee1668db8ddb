"""The CUDA path, as far as it can be tested without a GPU."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import reference
import sennit
from sennit.kernels.experts import grouped, looped, triton_grouped
from sennit.kernels.experts.function import BACKENDS, fused_experts
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import Routes, Stacks
from triton_cases import LAYERS, PRODUCT_LAYERS, check_layer, check_main_grads, check_steps, products_of, rounded_case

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
@pytest.mark.sweep(5)
@pytest.mark.parametrize("knows_routed", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", PRODUCT_LAYERS)
def test_tritons_products_equal_the_reference(interpret, name, dtype, knows_routed):
    interpret(check_layer, name, dtype, "cpu", knows_routed, "triton")


@needs_triton
def test_tritons_products_sum_into_the_main_gradient(interpret):
    interpret(check_main_grads, torch.float16, "cpu")


@needs_triton
@settings(max_examples=20)
@given(st.integers(1, 40), st.integers(1, 600), st.integers(1, 4), st.sampled_from(DTYPES))
def test_each_kernel_equals_its_pytorch_step(interpret, rows, width, k, dtype):
    interpret(check_steps, rows, width, k, dtype, "cpu")


def compile_step(name, dtype, capability):
    import triton
    from triton.backends.compiler import GPUTarget

    from sennit.kernels.experts import triton_kernels
    from sennit.kernels.experts.triton_steps import tiling

    kernel, constants = getattr(triton_kernels, name), {"K": 8, **tiling(776)}
    types = {"tokens": "*i64", "places": "*i64", "grad_routing": "*fp32", "count": "i32"}
    types |= dict.fromkeys(constants, "constexpr")
    signature = {argument: types.get(argument, f"*{dtype}") for argument in kernel.arg_names}
    source = triton.compiler.ASTSource(
        kernel, signature, {key: constants[key] for key in constants if key in signature}
    )
    code = triton.compile(source, target=GPUTarget("cuda", capability, 32)).asm
    return code["ttir"], code["ptx"], len(code["cubin"])


@needs_triton
@pytest.mark.sweep(5)
@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize("name", ["gather", "combine", "gated_silu", "gated_silu_backward"])
def test_each_step_compiles(build, name, dtype, capability):
    ir, ptx, size = build(compile_step, name, dtype, capability)
    assert size > 0 and f".target sm_{capability}" in ptx
    assert "tt.atomic" not in ir
    # A row times a width may pass 2**31.
    products = [line for line in ir.splitlines() if "arith.muli" in line and "tensor<" in line]
    assert products and all("xi64>" in line for line in products)


def launches_of_products(**sizes):
    """Each launch of a product in two passes, with its arguments. On the meta device, a wait for a value fails."""
    from sennit.kernels.experts import triton_product_kernels, triton_products, triton_steps

    choices, tensors, spec, _ = rounded_case(torch.bfloat16, tokens=4, experts=3, k=2, **sizes)
    hidden, shares, *weights = (tensor.to("meta", torch.bfloat16).requires_grad_() for tensor in tensors)
    spec = replace(spec, main_grads=tuple(MainGrad(weight.float()) for weight in weights[:4]))
    with (
        products_of("triton"),
        mock.patch.object(triton_steps, "kernels"),
        mock.patch.object(triton_products, "kernels") as kernels,
        mock.patch.object(torch, "autocast"),
    ):
        for _ in range(2):
            fused_experts(hidden, choices.to("meta"), shares, Stacks(*weights), spec).sum().backward()
    for name in ("multiply", "add_product"):
        kernel = getattr(triton_product_kernels, name)
        for call in getattr(kernels, name).__getitem__.return_value.call_args_list:
            yield kernel, dict(zip(kernel.arg_names, call.args, strict=False)) | call.kwargs


def compile_products(capability, sizes, only):
    import triton
    from triton.backends.compiler import GPUTarget

    types, built = {torch.bfloat16: "*bf16", torch.float32: "*fp32", torch.int64: "*i64"}, {}
    for kernel, arguments in list(launches_of_products(**sizes))[only]:
        options = {name: arguments.pop(name) for name in ("num_warps", "num_stages")}
        constants = {name: value for name, value in arguments.items() if not torch.is_tensor(value)}
        signature = {
            name: "constexpr" if name in constants else types[arguments[name].dtype] for name in kernel.arg_names
        }
        # A launch tells the compiler that the tensors are aligned. Only then does it pipeline through shared memory.
        aligned = {(place,): [["tt.divisibility", 16]] for place, name in enumerate(signature) if name not in constants}
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        code = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
        built[code.hash] = code.asm["ttir"], code.asm["ptx"], code.metadata.shared
    return list(built.values())


BUILDS = {
    "the first kernel": ({"hidden": 2048, "width": 768}, slice(1)),
    "plain": ({"hidden": 2048, "width": 768}, slice(None)),
    "transposed": ({"hidden": 2880, "width": 720, "transposed": True}, slice(None)),
    "low rank": ({"hidden": 2048, "width": 768, "biased": True, "rank": 8}, slice(None)),
    "odd": ({"hidden": 131, "width": 67}, slice(None)),
}


@needs_triton
@pytest.mark.sweep(len(BUILDS) * 3)
@pytest.mark.parametrize("capability", [80, 89, 90])
@pytest.mark.parametrize("name", BUILDS)
def test_the_products_compile_and_fit_in_shared_memory(build, name, capability):
    built = build(compile_products, capability, *BUILDS[name])
    assert built
    for ir, ptx, shared in built:
        assert f".target sm_{capability}" in ptx and "mma" in ptx and "tt.atomic" not in ir
        assert 0 < shared <= 99 * 1024  # The most that sm_86 and sm_89 give a program.


@pytest.mark.parametrize(
    ("kernels", "major", "width", "expected"),
    [("triton", major, 8, grouped if major in (9, 10) else triton_grouped) for major in (8, 9, 10, 12)]
    + [("triton", 9, 7, triton_grouped), ("torch", 8, 8, grouped), ("torch", 8, 7, looped)],
)
def test_tritons_products_serve_only_on_request_where_grouped_mm_has_no_kernel(
    monkeypatch, kernels, major, width, expected
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (major, 0))
    hidden = SimpleNamespace(is_cuda=True, dtype=torch.bfloat16, device="cuda")
    choices, (_, _, *weights), *_ = rounded_case(torch.bfloat16, tokens=3, experts=2, k=1, width=width)
    operands = hidden, Routes.sort(choices, 2), Stacks(*weights)
    assert next(backend for backend in BACKENDS[kernels] if backend.supports(*operands)) is expected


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
