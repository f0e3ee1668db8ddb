"""All four kinds of parallelism at once."""

import pytest
from hypothesis import given, settings

from drawn_layouts import layouts
from families import DENSE, MOE, deep
from parity import SCHEDULES, assert_parity


@pytest.mark.parametrize(("number", "family"), list(enumerate([*MOE, *DENSE])))
@pytest.mark.sweep(14)
def test_on_eight_ranks(number, family):
    options = {"schedule": SCHEDULES[number % 4], "zero": number // 2 % 4, "recompute": number % 3 == 0}
    model = deep(family, 4 if options["schedule"] == "interleaved" else 2, tie_word_embeddings=number % 2 == 0)
    assert_parity(model, 8, ep=4 if family in MOE else 1, tp=2, pp=2, clip=0.5, **options)


def assert_layout_equal(drawn):
    model, ranks, options = drawn
    assert_parity(model, ranks, clip=0.5, **options)


def assert_layout_equal_on_stand_in(drawn):
    model, ranks, options = drawn
    assert_parity(model, ranks, stand_in=True, clip=0.5, **options)


@pytest.mark.parametrize("examples", [3, pytest.param(10, marks=pytest.mark.slow)])
def test_drawn_layouts(examples):
    settings(max_examples=examples, phases=["generate"])(given(layouts())(assert_layout_equal))()


@pytest.mark.parametrize("examples", [1, pytest.param(10, marks=pytest.mark.slow)])
def test_drawn_layouts_on_the_cuda_path_and_in_an_order_that_nccl_takes(examples):
    settings(max_examples=examples, phases=["generate"])(given(layouts())(assert_layout_equal_on_stand_in))()
