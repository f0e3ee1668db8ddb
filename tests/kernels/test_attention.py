"""Attention by document, against the formula with a mask over the whole row."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sennit.kernels import attention
from sennit.kernels.attention import Pattern, attend
from stand_in import StandIn


def with_one_mask(query, key, value, lengths, pattern):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * pattern.scale
    if pattern.softcap:
        scores = torch.tanh(scores / pattern.softcap) * pattern.softcap
    document, place = torch.repeat_interleave(torch.tensor(lengths)), torch.arange(len(query))
    ages = place[:, None] - place
    powers = scores.exp() * ((document[:, None] == document) & (ages >= 0) & (ages < (pattern.window or len(query))))
    total = powers.sum(-1, keepdim=True) + (0 if pattern.sinks is None else pattern.sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", powers / total, value)


def draw(tokens, key_heads, value_width):
    torch.manual_seed(0)
    shapes = (tokens, 4, 8), (tokens, key_heads, 8), (tokens, key_heads, value_width), (4,)
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@given(
    st.lists(st.sampled_from([1, 2, 5, 5, 12, 40]), min_size=1, max_size=5),
    st.sampled_from([None, 1, 3, 5]),
    st.sampled_from([None, 0.7]),
    st.booleans(),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([4, 8, 24]),
)
def test_values_and_gradients(lengths, window, softcap, has_sinks, key_heads, value_width):
    *inputs, sinks = draw(sum(lengths), key_heads, value_width)
    pattern, results = Pattern(0.3, window, softcap, sinks if has_sinks else None), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(attention, "SCORES_AT_ONCE", 1)
        for function in (attend, with_one_mask):
            output = function(*inputs, lengths, pattern)
            results.append([output, *torch.autograd.grad(output.sin().sum(), inputs + [sinks] * has_sinks)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("window", [None, 3])
def test_a_gpu_takes_all_documents_in_one_kernel(window):
    inputs, lengths, pattern = draw(19, 2, 4)[:3], [7, 1, 11], Pattern(0.3, window)
    with StandIn() as gpu:
        got = attend(*(each.bfloat16().to("cuda", non_blocking=True) for each in inputs), lengths, pattern)
        assert gpu.varlen_calls == 1 and not gpu.waits
        got = got.cpu().float()
    torch.testing.assert_close(got, with_one_mask(*inputs, lengths, pattern), rtol=0.03, atol=0.03)
