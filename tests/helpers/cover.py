"""Picks few cases that still have every pair of values. Most faults need no more than two options to show."""

import itertools
import random


def pairs_in(case):
    """`case` is a dict of hashable values. A single value counts as a pair with itself."""
    return set(itertools.combinations_with_replacement(case.items(), 2))


def pairwise(factors, is_valid, seed=0, draws=4000):
    """Valid cases, in which each pair of values occurs that any of the valid cases among the draws has."""
    generator = random.Random(seed)
    drawn = ({name: generator.choice(values) for name, values in factors.items()} for _ in range(draws))
    valid = [(case, pairs_in(case)) for case in drawn if is_valid(case)]
    missing = set().union(*(pairs for _, pairs in valid))
    cases = []
    while missing:
        case, pairs = max(valid, key=lambda each: len(each[1] & missing))
        cases.append(case)
        missing -= pairs
    return cases


def most_varied(cases, count, seed):
    """The places of `count` cases, chosen greedily for the most values, and then for the most pairs."""
    places = list(range(len(cases)))
    random.Random(seed).shuffle(places)
    seen, chosen = set(), []

    def news(place):
        unseen = pairs_in(cases[place]) - seen
        return sum(first == second for first, second in unseen), len(unseen)

    while len(chosen) < count:
        chosen.append(max((place for place in places if place not in chosen), key=news))
        seen |= pairs_in(cases[chosen[-1]])
    return chosen
