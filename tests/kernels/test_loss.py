"""The fused head and loss, and the lazy logits that lead to it, against plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from sennit.core.world import Group
from sennit.kernels.cross_entropy.softmax import LogitTransform
from sennit.kernels.cross_entropy.summed import FusedLoss, VocabShard, summed_cross_entropy
from sennit.losses.lazy_logits import lazy_logits
from sennit.parallel.tensor.vocabulary import VocabParallel

SQUASHES = [LogitTransform(), LogitTransform(0.25), LogitTransform(-2.0), LogitTransform(1 / 3, softcap=3.0)]


def case(tokens, words, width=16, dtype=torch.float32):
    torch.manual_seed(0)
    tensors = (torch.randn(tokens, width), torch.randn(words, width) * 0.3, torch.randn(words))
    labels = torch.randint(words, (tokens,)).masked_fill(torch.rand(tokens) < 0.3, -100)
    return [tensor.to(dtype).requires_grad_() for tensor in tensors], labels


def plain(inputs, labels, squash):
    logits = F.linear(*inputs) * squash.scale
    return F.cross_entropy(
        logits if squash.softcap is None else logits.tanh() * squash.softcap, labels, reduction="sum"
    )


def fused(inputs, labels, squash):
    return summed_cross_entropy(*inputs, labels, -100, squash, VocabShard(range(len(inputs[1])), len(inputs[1])))


def masked(inputs, labels, squash):
    """As on a GPU, where the ignored tokens stay in."""
    words = VocabShard(range(len(inputs[1])), len(inputs[1]))
    return FusedLoss.apply(*inputs, labels, labels != -100, squash, words, True)


def assert_like_plain(function, inputs, labels, squash, tolerance, scale=0.7):
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    got, expected = function(inputs, labels, squash), plain(exact, labels, squash)
    gradients = zip(torch.autograd.grad(got * scale, inputs), torch.autograd.grad(expected * scale, exact), strict=True)
    for ours, theirs in [(got, expected), *gradients]:
        assert (ours - theirs).norm() <= tolerance * theirs.norm()


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 40), st.integers(20, 70), st.sampled_from(SQUASHES), st.sampled_from([fused, masked]))
def test_equals_the_plain_formula(tokens, words, squash, function):
    assert_like_plain(function, *case(tokens, words), squash, 1e-5)


@pytest.mark.parametrize("function", [fused, masked])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2), (torch.float16, 1e-3)])
def test_several_chunks(function, dtype, tolerance):
    assert_like_plain(function, *case(400, 17_000, 8, dtype), SQUASHES[-1], tolerance)


def test_fp16_keeps_small_probabilities():
    inputs, _ = case(8, 50, dtype=torch.float16)
    inputs[2].data[1:] = -20
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    labels = torch.zeros(8, dtype=torch.int64)
    (got,) = torch.autograd.grad(fused(inputs, labels, LogitTransform()) * 2**15, inputs[1])
    (expected,) = torch.autograd.grad(plain(exact, labels, LogitTransform()) * 2**15, exact[1])
    assert (got[1:] - expected[1:]).norm() <= 2e-2 * expected[1:].norm()


def test_fp16_does_not_overflow_when_the_loss_scale_is_small():
    inputs, labels = case(300, 50, dtype=torch.float16)
    inputs[0].data[:, 0], inputs[1].data[:, 0] = 1000, 0
    inputs[0].data[:, 1], inputs[1].data[0, 1] = 0, 500
    assert_like_plain(fused, inputs, torch.zeros_like(labels), LogitTransform(), 2e-3, scale=1e-2)


def test_costs_three_products_and_none_for_a_gradient_that_is_not_wanted():
    def products(inputs, labels):
        with torch.profiler.profile() as profile:
            if (loss := fused(inputs, labels, LogitTransform())).requires_grad:
                loss.backward()
        return sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events())

    (hidden, weight, _), labels = case(10, 20)
    assert products([hidden, weight, None], labels) == 3
    assert products([hidden, weight.detach(), None], labels) == 2
    with torch.no_grad():
        assert products([hidden, weight, None], labels) == 1


def test_a_kept_graph_gives_the_same_gradient_again():
    inputs, labels = case(10, 20)
    loss = fused(inputs, labels, LogitTransform()) * 3
    first = torch.autograd.grad(loss, inputs, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, inputs), first)
    assert_like_plain(fused, inputs, labels, LogitTransform(), 1e-5)


@pytest.mark.parametrize("label", [-1, 20])
def test_a_label_outside_the_vocabulary_fails(label):
    with pytest.raises((RuntimeError, IndexError), match="out of bounds"):
        fused(case(1, 20)[0], torch.tensor([label]), LogitTransform())


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, logits: logits * 2)
    backward = staticmethod(lambda ctx, gradient: gradient * 2)


def loss_of(logits, labels, **keywords):
    return F.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels.flatten(), **keywords)


def changed_in_place(logits, labels):
    view, halved = logits.view(-1, 11), logits / 2
    logits[..., 3] = -5.0
    return loss_of(view, labels) + loss_of(halved, labels)


def looked_at_without_gradients(logits, labels):
    with torch.no_grad():
        best = logits.max()
    return loss_of(logits, labels) * best


FUSED = {
    "mean": loss_of,
    "sum": lambda x, y: loss_of(x.float().contiguous().to(x.device), y, reduction="sum"),
    "module": lambda x, y: torch.nn.CrossEntropyLoss(ignore_index=4)(x.view(-1, x.size(-1)), y.abs().view(-1) % 11),
    "scaled": lambda x, y: loss_of(3 * x / 2 * 0.5, y),
    "capped": lambda x, y: loss_of(torch.tanh(x / 3) * 3, y),
    "shifted": lambda x, y: loss_of(x[..., :-1, :].flatten(0, 1), y[:, 1:]),
    "no labels": lambda x, y: loss_of(x, torch.full_like(y, -100)),
    "twice": lambda x, y: loss_of(x, y) + loss_of(x / 2, y),
}
WHOLE = {
    "smoothed": lambda x, y: loss_of(x, y, label_smoothing=0.1),
    "weighted": lambda x, y: loss_of(x, y, weight=torch.arange(11.0)),
    "each token": lambda x, y: loss_of(x, y, reduction="none").square().sum(),
    "soft labels": lambda x, y: F.cross_entropy(x.view(-1, 11), x.view(-1, 11).softmax(1)),
    "fewer words": lambda x, y: loss_of(x[..., :7], y.clamp(max=6)),
    "other rows": lambda x, y: x.view(11, -1)[0].sum(),
    "capped twice": lambda x, y: loss_of(x.tanh().tanh(), y),
    "rounded": lambda x, y: loss_of(x.to(torch.bfloat16).float(), y),
    "in a list": lambda x, y: torch.cat([x, x * 2]).logsumexp(-1).mean() + loss_of(x, y),
    "own function": lambda x, y: loss_of(Doubled.apply(x / 3), y),
    "in place": changed_in_place,
    "no_grad": looked_at_without_gradients,
}


@pytest.mark.parametrize("name", FUSED | WHOLE)
def test_lazy_logits_act_like_real_ones(name):
    inputs, labels = case(12, 11)
    hidden, labels, use = inputs[0].view(3, 4, -1), labels.view(3, 4), (FUSED | WHOLE)[name]
    lazy = lazy_logits(hidden, *inputs[1:], VocabParallel(11, Group()))
    got, expected = use(lazy, labels), use(F.linear(hidden, *inputs[1:]), labels)
    assert (lazy.whole is None) == (name in FUSED)
    torch.testing.assert_close(got, expected, equal_nan=True)
    torch.testing.assert_close(torch.autograd.grad(got, inputs), torch.autograd.grad(expected, inputs))
