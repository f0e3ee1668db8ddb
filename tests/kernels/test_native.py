"""The CPU's fused kernels equal PyTorch's operators, and PyTorch does their work where they cannot be built."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import reference
from kernel_cases import make_case, run_case
from sennit.core.weights import skeleton_of
from sennit.kernels.cpu import native
from sennit.kernels.cpu.expert_steps import LoopSteps, NativeSteps
from sennit.kernels.cpu.norm import NativeRMSNorm
from sennit.kernels.experts.activation import GatedSilu
from sennit.kernels.experts.function import fused_experts
from sennit.kernels.experts.reference import reference_experts
from sennit.model.patches import Patch, is_patched
from sennit.model.speed.cpu import fuse_norms_on_cpu
from sennit.probe.norms import find_plain_norms

needs_compiler = pytest.mark.skipif(native.library(torch.float32) is None, reason="there is no C compiler with OpenMP")


@pytest.fixture(params=[1, 3], ids=["one thread", "three threads"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def assert_steps_agree(rows, width):
    generator = torch.Generator().manual_seed(rows)
    preact, weights, grad = (torch.randn(rows, each, generator=generator) for each in (2 * width, 1, width))
    preact, tokens = preact * torch.logspace(-3, 2.5, rows)[:, None], torch.randint(5, (rows,), generator=generator)
    results = []
    for steps in (NativeSteps(GatedSilu()), LoopSteps(GatedSilu())):
        steps.scatter_add(total := torch.ones(5, width), tokens, grad)
        results.append(
            [total, steps.activate(preact, weights), *steps.activate_backward(preact, weights, grad.clone())]
        )
    for ours, theirs in zip(*results, strict=True):
        assert ours.shape == theirs.shape and (ours - theirs).norm() <= 1e-5 * theirs.norm() + 1e-30


@needs_compiler
@given(st.integers(0, 40), st.integers(1, 70))
def test_each_step_equals_pytorchs(rows, width):
    assert_steps_agree(rows, width)


@needs_compiler
def test_large_steps_and_the_activations_whole_range(threads):
    assert_steps_agree(700, 101)
    gates = torch.cat([torch.linspace(-80, 80, 100_001), torch.tensor([1e30, torch.inf, torch.nan])])[:, None]
    ours = NativeSteps(GatedSilu()).activate(torch.cat([gates, torch.ones_like(gates)], 1), torch.ones_like(gates))
    torch.testing.assert_close(ours, nn.functional.silu(gates.double()).float(), rtol=4e-7, atol=0, equal_nan=True)


@needs_compiler
@given(st.integers(0, 40), st.integers(1, 70))
def test_in_bf16_each_step_is_the_fp32_step_rounded_once(rows, width):
    generator, steps = torch.Generator().manual_seed(rows), NativeSteps(GatedSilu())
    inputs = [torch.randn(rows, each, generator=generator).bfloat16() for each in (2 * width, 1, width, width)]
    inputs[0][:1, :1], results = torch.nan, []
    for dtype in (torch.bfloat16, torch.float32):
        preact, weights, grad, hidden = (each.to(dtype, copy=True) for each in inputs)
        steps.scatter_add(total := torch.ones(3, width), torch.arange(rows) % 3, grad)
        normed = NativeRMSNorm.apply(hidden.requires_grad_(), torch.linspace(1, 2, width), 1e-2)
        normed.backward(grad)
        activated = steps.activate(preact, weights), *steps.activate_backward(preact, weights, grad)
        results.append([total, normed, hidden.grad, *activated])
    for narrow, wide in zip(*results, strict=True):
        # The two are summed in vectors of other lengths, which can tip a rounding.
        torch.testing.assert_close(narrow, wide.to(narrow.dtype), rtol=2**-7, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("compiler", ["", "no-such-compiler", "false"])
def test_without_a_compiler_pytorch_does_the_work(compiler, monkeypatch, tmp_path):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(native, "library", native.library.__wrapped__)
    assert native.library(torch.float32) is None
    case = make_case(20, 3, 2)
    reference.assert_equal_tensors(run_case(fused_experts, case), run_case(reference_experts, case), 1e-5)


class ClampedRMSNorm(LlamaRMSNorm):
    def forward(self, hidden):
        return super().forward(hidden.clamp(-1000, 1000))


class DetachedRMSNorm(LlamaRMSNorm):
    def forward(self, hidden):
        return self.weight * hidden * (hidden.detach().square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt()


@needs_compiler
@pytest.mark.parametrize(
    ("kind", "is_fused"),
    [(LlamaRMSNorm, True), (Gemma2RMSNorm, True), (ClampedRMSNorm, False), (DetachedRMSNorm, False)],
)
def test_a_norm_is_fused_only_if_a_trial_shows_it_equal(kind, is_fused, threads):
    torch.manual_seed(0)
    stock, results = kind(100), []
    nn.init.normal_(stock.weight)
    fuse_norms_on_cpu(ours := copy.deepcopy(stock), find_plain_norms(skeleton_of(stock)))
    assert is_patched(ours, Patch.KERNEL) == is_fused
    rows, grad_output = torch.randn(2, 200, 3, 100).transpose(1, 2)
    for norm in (stock, ours):
        output = norm(input := rows.clone().requires_grad_())
        first = torch.autograd.grad(output, [input, norm.weight], grad_output, retain_graph=True)
        (slope,) = torch.autograd.grad(output, input, grad_output, create_graph=True)
        results.append(dict(enumerate([output, *first, *torch.autograd.grad(slope.square().sum(), norm.weight)])))
    assert ("Native" in output.grad_fn.name()) == is_fused
    reference.assert_equal_tensors(results[1], results[0], 1e-5, floor=0)
