"""The tree of a micro-batch, attention on it, and the micro-batches of each rank."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import reference
from sennit.batching.micro_batches import deal
from sennit.batching.prefixes import Prefixes
from sennit.kernels.attention import Pattern, attend
from sennit.kernels.branch_attention import QUERIES_AT_ONCE, Branches, attend_branches
from trees import packed_tree_batch, tree_batch


@given(st.integers(0, 999), st.sampled_from([tree_batch, packed_tree_batch]), st.sampled_from([1, 8]))
def test_a_tree_has_every_document_and_each_start_only_once(seed, make, multiple_of):
    batch = make(seed)
    tree = Prefixes(batch).tree(multiple_of)
    row = {key: values[0] for key, values in tree.inputs(batch).items()}
    is_real = batch.get("real_tokens", batch.get("attention_mask")).bool()
    assert torch.equal(tree.places >= 0, is_real) and tree.length % multiple_of == 0
    assert torch.equal(row["input_ids"][tree.places][is_real], batch["input_ids"][is_real])
    assert torch.equal(tree.by_label(row["shift_labels"][None] + 100)[:, :-1] - 100, batch["labels"][:, 1:])
    assert row["real_tokens"].sum() == is_real.sum() == row["real_tokens"].count_nonzero() + tree.saved

    inner_starts = []
    for path, own in zip(tree.branches.paths, tree.branches.own, strict=True):
        if row["real_tokens"][path].all():
            assert torch.equal(row["position_ids"][path], torch.arange(len(path)))
            ids = row["input_ids"][path].tolist()
            inner_starts += [tuple(ids[: last + 2]) for last in range(len(path) - own, len(path) - 1)]
    assert len(set(inner_starts)) == len(inner_starts)


def test_rows_share_only_up_to_where_their_given_experts_differ():
    ids = torch.arange(60).expand(2, -1)
    routes = torch.zeros(2, 60, 3, 2, dtype=torch.long)
    routes[1, 45, 2, 1] = 1
    assert Prefixes({"input_ids": ids, "labels": ids}).saved == 60
    assert Prefixes({"input_ids": ids, "labels": ids, "routed_experts": routes}).saved == 45
    assert Prefixes({"input_ids": ids, "labels": ids, "pixel_values": torch.ones(2, 60)}).saved == 0


@given(st.lists(st.integers(0, 99), min_size=1, max_size=20), st.integers(1, 5))
def test_ranks_get_each_micro_batch_once_and_about_the_same_work(sizes, ranks):
    hands = deal(sizes, ranks)
    assert sorted(number for hand in hands for number in hand) == list(range(len(sizes)))
    assert max(map(len, hands)) == -(-len(sizes) // ranks)
    loads = [sum(sizes[number] for number in hand) for hand in hands]
    assert max(loads) - min(loads) <= max(sizes)


@given(st.sampled_from([None, 1, 5, 300]), st.booleans(), st.sampled_from([None, 3.0]), st.sampled_from([4, 8]))
def test_attention_on_branches_equals_that_on_whole_documents(window, has_sinks, softcap, value_width):
    torch.manual_seed(0)
    own = [9, QUERIES_AT_ONCE + 7, 1]
    first, second, third = torch.arange(sum(own)).split(own)
    branches = Branches([first, torch.cat([first[:6], second]), torch.cat([first[:6], second[:99], third])], own)
    inputs = [torch.randn(sum(own), *shape, requires_grad=True) for shape in ((4, 8), (2, 8), (2, value_width))]
    pattern = Pattern(0.3, window, softcap, torch.randn(4) if has_sinks else None)
    whole = attend(*(each[torch.cat(branches.paths)] for each in inputs), branches.lengths(), pattern)
    expected = torch.cat([each[-count:] for each, count in zip(whole.split(branches.lengths()), own, strict=True)])
    got = attend_branches(*inputs, branches, pattern)
    torch.testing.assert_close(got, expected)
    gradient = torch.randn_like(got)
    reference.assert_equal_tensors(
        *(dict(enumerate(torch.autograd.grad(it, inputs, gradient))) for it in (got, expected))
    )
