"""`Layout`: rank arithmetic, with no process group."""

import math
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sennit import Layout, LayoutError, OptionError
from sennit.core.layout import cut_layers, divisors
from sennit.options import AXES


@st.composite
def layouts(draw):
    pp, dp, tp = (draw(st.integers(1, 4)) for _ in AXES)
    ep = draw(st.sampled_from(divisors(dp * tp)))
    return Layout(pp * dp * tp, ep=ep, tp=tp, pp=pp, order=draw(st.permutations(AXES)))


def test_two_pipelines_of_two_stages():
    layout = Layout(4, pp=2, order=("dp", "pp"))
    assert [layout.coordinates(rank) for rank in range(4)] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert layout.groups("pp") == [[0, 1], [2, 3]]
    assert layout.groups("dp") == [[0, 2], [1, 3]]
    assert [layout.stage(rank) for rank in range(4)] == [0, 1, 0, 1]
    assert [layout.neighbours(rank) for rank in range(4)] == [(None, 1), (0, None), (None, 3), (2, None)]
    assert [layout.layers(rank, 12) for rank in range(4)] == [[0, 1, 2, 3, 4, 5], [6, 7, 8, 9, 10, 11]] * 2


def test_tensor_and_expert_ranks_are_neighbours_by_default():
    layout = Layout(16, ep=4, tp=2, pp=2)
    assert [layout.group(axis, 13) for axis in ("tp", "ep", "dp", "replica", "pp")] == [
        [12, 13],
        [12, 13, 14, 15],
        [9, 11, 13, 15],
        [9, 13],
        [5, 13],
    ]


@given(layouts())
def test_coordinates_count_the_ranks_in_order(layout):
    places = [layout.coordinates(rank) for rank in range(layout.ranks)]
    assert places == sorted(set(places))
    assert places[-1] == tuple(layout.size(axis) - 1 for axis in layout.order)


@given(layouts(), st.sampled_from([*AXES, "ep", "replica"]))
def test_every_rank_is_in_one_group_of_each_axis(layout, axis):
    groups = layout.groups(axis)
    assert sorted(rank for group in groups for rank in group) == list(range(layout.ranks))
    assert all(len(group) == layout.size(axis) and group == sorted(group) for group in groups)


@given(layouts(), st.sampled_from(AXES))
def test_a_groups_ranks_differ_only_along_its_axis(layout, axis):
    for group in layout.groups(axis):
        for name, places in zip(layout.order, zip(*map(layout.coordinates, group), strict=True), strict=True):
            assert list(places) == (list(range(len(group))) if name == axis else [places[0]] * len(group))


@given(layouts())
def test_replicas_share_a_stage_and_a_place_among_the_experts(layout):
    for group in layout.groups("ep"):
        assert len(set(map(layout.stage, group))) == 1
    for group in layout.groups("replica"):
        assert len({(layout.stage(rank), layout.group("ep", rank).index(rank)) for rank in group}) == 1


@given(layouts())
def test_neighbours_name_each_other(layout):
    for rank in range(layout.ranks):
        before, after = layout.neighbours(rank)
        assert (before is None, after is None) == (layout.stage(rank) == 0, layout.stage(rank) == layout.pp - 1)
        if after is not None:
            assert (layout.neighbours(after)[0], layout.stage(after)) == (rank, layout.stage(rank) + 1)


@given(layouts(), st.integers(4, 40))
def test_a_pipeline_holds_each_layer_once_with_the_fewest_last(layout, count):
    held = [layout.layers(rank, count) for rank in layout.group("pp", 0)]
    assert sum(held, []) == list(range(count))
    sizes = list(map(len, held))
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] == math.ceil(count / layout.pp) <= sizes[-1] + 1


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6))
def test_a_given_cut_is_kept(cut):
    assert list(map(len, cut_layers(sum(cut), len(cut), cut))) == cut


def test_more_stages_than_ranks_go_round_in_turn():
    assert [Layout(2, pp=2).layers(rank, 6, [2, 1, 1, 2]) for rank in range(2)] == [[0, 1, 3], [2, 4, 5]]


@given(st.integers(1, 24), st.fixed_dictionaries(dict.fromkeys(("ep", "tp", "pp"), st.integers(1, 9))))
def test_following_the_refusals_leads_to_a_layout(ranks, degrees):
    for _ in degrees:
        try:
            Layout(ranks, **degrees)
        except LayoutError as error:
            name, largest = re.search(r"Use (\w+)=.*?(\d+)\.$", str(error)).groups()
            degrees = degrees | {name: int(largest)}
    layout = Layout(ranks, **degrees)
    assert layout.dp * layout.tp * layout.pp == ranks
    assert layout.dp * layout.tp % layout.ep == 0


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Layout(8, pp=3), "pp=3 does not divide 8 ranks. Use pp=1, 2, 4 or 8."),
        (lambda: Layout(8, pp=2, tp=8), "tp=8 does not divide 4 ranks, which each of the 2 stages has. Use tp=1, 2 or"),
        (lambda: Layout(8, pp=4, ep=4), "Use ep=1 or 2."),
        (lambda: Layout(0), "ranks=0"),
        (lambda: Layout(2, tp=2.0), "tp=2.0"),
        (lambda: Layout(4, pp=2, order=["pp"]), "must name each axis"),
        (lambda: Layout(2, order=["dp", "dp"]), "must name each axis"),
        (lambda: Layout(2, order=["dp", "ep"]), "must name each axis"),
        (lambda: Layout(2, order="dp"), "must name each axis"),
        (lambda: Layout(2, order=None), "must name each axis"),
        (lambda: Layout(1, order=[]), "must name each axis"),
        (lambda: Layout(2).groups("data"), "no axis 'data'"),
        (lambda: Layout(2).stage(2), "no rank 2. Use one from 0 to 1."),
        (lambda: Layout(2).group("dp", -1), "no rank -1"),
        (lambda: Layout(4, pp=4).layers(0, 3), "Use at most 3 stages."),
        (lambda: Layout(2, pp=2).layers(0, 5, [2, 2]), "Use one like [3, 2]."),
        (lambda: Layout(2, pp=2).layers(0, 5, [5, 0]), "1 or more layers"),
        (lambda: Layout(2, pp=2).layers(0, 5, [1, 2, 2]), "each of 2 stages"),
    ],
)
def test_what_does_not_fit_is_refused_with_what_would(call, message):
    with pytest.raises(OptionError, match=re.escape(message)):
        call()


def test_a_layout_prints_as_a_table():
    assert str(Layout(4, ep=2, pp=2, order=("dp", "pp"))).splitlines() == [
        "4 ranks: dp=2 x pp=2, experts over ep=2",
        "  rank    dp    pp    ep",
        "     0     0     0     0",
        "     1     0     1     0",
        "     2     1     0     1",
        "     3     1     1     1",
    ]
