"""The choice of experts, for any scores and any groups."""

from hypothesis import assume, given
from hypothesis import strategies as st

from sennit.pruning.choice import RouterShape


@st.composite
def routers(draw):
    groups = draw(st.integers(1, 5))
    length = draw(st.integers(2, 7))
    chosen_groups = draw(st.integers(1, groups))
    return RouterShape(groups * length, draw(st.integers(1, chosen_groups * length)), groups, chosen_groups)


@given(routers())
def test_the_sizes_are_those_that_leave_equal_groups_and_enough_to_choose_from(router):
    equal = [size for size in range(1, router.experts) if size % router.groups == 0]
    assert list(router.sizes) == [size for size in equal if size // router.groups * router.chosen_groups >= router.k]


@given(routers(), st.data())
def test_each_group_keeps_its_best_and_no_expert_changes_its_group(router, data):
    assume(router.sizes)
    # Few distinct values, so that ties are common.
    score = st.sampled_from([0.0, 0.5, 1.0]) | st.floats(0, 10)
    scores = data.draw(st.lists(score, min_size=router.experts, max_size=router.experts))
    keep = data.draw(st.sampled_from(router.sizes))
    kept = router.best(scores, keep)

    assert len(kept) == keep and kept == sorted(set(kept))
    old_length, new_length = router.experts // router.groups, keep // router.groups
    assert [old // old_length for old in kept] == [new // new_length for new in range(keep)]
    for dropped in set(range(router.experts)) - set(kept):
        rivals = [expert for expert in kept if expert // old_length == dropped // old_length]
        assert all((scores[rival], -rival) > (scores[dropped], -dropped) for rival in rivals)
    # So the table's sizes are steps of one and the same pruning.
    assert set(router.best(scores, router.sizes[0])) <= set(kept)
