"""The fused expert kernel against plain autograd, and the arithmetic of placement."""

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from kernel_cases import ACTIVATIONS, make_case, run_case
from reference import assert_equal_tensors
from sennit.core.region import Region
from sennit.kernels.experts import looped
from sennit.kernels.experts.activation import GatedSilu, recognise
from sennit.kernels.experts.function import fused_experts
from sennit.kernels.experts.grouped import GroupedBackend
from sennit.kernels.experts.main_grad import MainGrad
from sennit.kernels.experts.operands import Stacks
from sennit.kernels.experts.reference import reference_experts
from sennit.parallel.expert.placement import Placement

VARIANTS = (st.sampled_from(list(ACTIVATIONS)), st.booleans(), st.booleans())


@pytest.mark.parametrize("backend", [looped.LoopedBackend, GroupedBackend])
@given(st.integers(1, 30), st.integers(1, 6), st.integers(1, 3), *VARIANTS, st.sampled_from([0, 0, 3]))
def test_each_path_equals_plain_autograd(backend, tokens, experts, k, kind, transposed, biased, rank):
    case = make_case(tokens, experts, k, kind, transposed, biased or bool(rank), rank=rank)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(looped, "BLOCK_ROWS", 7)
        results = run_case(partial(fused_experts, backend=backend()), case)
    assert_equal_tensors(results, run_case(reference_experts, case), 1e-5)


def test_no_tokens_give_zero_gradients():
    results = run_case(fused_experts, make_case(0, 3, 2, biased=True))
    assert results["output"].shape == (0, 16)
    assert not any(results[name].any() for name in Stacks._fields[:4])


def test_an_idle_expert_gets_exact_zeros_from_a_buffer_that_is_never_zeroed():
    _, (hidden, shares, *weights), spec, _ = make_case(9, 4, 1, biased=True)
    sinks = tuple(MainGrad(weight) for weight in weights)
    for sink in sinks:
        sink.buffer.fill_(torch.nan)
    stacks = Stacks(*(weight.requires_grad_() for weight in weights))
    for expert in (1, 1, 2):
        fused_experts(
            hidden, torch.full((9, 1), expert), shares, stacks, replace(spec, main_grads=sinks)
        ).sum().backward()
    assert all(weight.grad is None for weight in weights)
    for expert in (1, 1, 2):
        reference_experts(hidden, torch.full((9, 1), expert), shares, stacks, spec).sum().backward()
    for sink, weight in zip(sinks, weights, strict=True):
        assert not sink.total()[[0, 3]].any()
        torch.testing.assert_close(sink.total(), weight.grad)


def test_only_the_input_and_the_first_product_are_kept():
    choices, (hidden, shares, *weights), spec, _ = make_case(50, 4, 3)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        fused_experts(hidden.requires_grad_(), choices, shares, Stacks(*weights), spec)
    inputs, *firsts = (tensor for tensor in kept if tensor.ndim == 2 and tensor.shape[1] > 1)
    assert inputs.shape == (50, 16) and torch.cat(firsts).shape == (int((choices < 4).sum()), 16)


def test_a_clamped_gate_is_not_taken_for_the_plain_one():
    assert isinstance(recognise(lambda first: F.silu(first[:, :4]) * first[:, 4:], 8), GatedSilu)
    assert not isinstance(recognise(lambda first: F.silu(first[:, :4].clamp(max=1e4)) * first[:, 4:], 8), GatedSilu)


@given(st.integers(1, 40), st.integers(1, 12))
def test_each_expert_has_one_home_and_ranks_differ_by_one_at_most(experts, ranks):
    placement = Placement.even(experts, ranks)
    homes, slots = placement.locate(torch.arange(experts + 2)).unbind(1)
    assert [placement.held[home][slot] for home, slot in zip(homes[:-2], slots[:-2], strict=True)] == [*range(experts)]
    assert homes[-2:].tolist() == [ranks, ranks]
    assert max(map(len, placement.held)) - min(map(len, placement.held)) <= 1


@given(st.data())
def test_a_region_holds_what_the_same_cuts_of_the_tensor_give(data):
    whole = expected = torch.arange(1.0, 43).view(6, 7)
    region = Region.whole(whole.shape)
    for dim in data.draw(st.lists(st.integers(0, 1), max_size=3)):
        order = data.draw(st.permutations(range(expected.shape[dim])))[: data.draw(st.integers(0, 7))]
        region = region.keep(dim, *(range(index, index + 1) for index in order))
        expected = expected.index_select(dim, torch.tensor(order, dtype=torch.long))
    stored, again = torch.zeros(region.shape), torch.zeros_like(whole)
    region.take(whole, stored)
    region.put(stored, again)
    assert torch.equal(stored, expected)
    assert torch.equal(again, whole * torch.isin(whole, expected))
