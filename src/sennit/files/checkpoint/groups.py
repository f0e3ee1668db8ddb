"""Finds, for each of an optimizer's parameter groups, the saved group whose settings it gets."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from sennit.errors import ModelError

log = logging.getLogger("sennit")
Settings = Mapping[str, Any]


def match_by_members(members: Sequence[Sequence[str]], saved: Sequence[Sequence[str]]) -> list[int | None]:
    """Takes the names of each group's weights. A group none of whose weights was in the saved optimizer gets None."""
    homes = {name: index for index, names in enumerate(saved) for name in names}
    matches = []
    for names in members:
        sources = {homes[name]: name for name in names if name in homes}
        if len(sources) > 1:
            first, second, *_ = sources.values()
            raise ModelError(
                f"{first} and {second} share a parameter group here, but not in the checkpoint. Group the weights as "
                "they were when it was saved, or load the weights alone with optimizer=False."
            )
        matches.append(next(iter(sources), None))
    return matches


def match_by_settings(groups: Sequence[Settings], saved: Sequence[Settings], warns: bool) -> list[int | None]:
    """For a checkpoint that does not name its groups' weights. Settings that training left alone tell them apart."""

    def marks(among: Sequence[Settings], keys: Sequence[str]) -> list[str]:
        return [repr([group.get(key) for key in keys]) for group in among]

    keys = sorted({key for group in saved for key in group})
    unchanged = [key for key in keys if sorted(marks(groups, [key])) == sorted(marks(saved, [key]))]
    ours = marks(groups, unchanged)
    theirs = marks(saved, unchanged)
    if sorted(ours) != sorted(theirs):
        ours = theirs = [""] * len(saved)
    if len(set(ours)) < len(ours) and warns:
        log.warning("The checkpoint does not name its parameter groups' weights. Groups that look alike go by order.")
    places = {mark: iter([index for index, other in enumerate(theirs) if other == mark]) for mark in theirs}
    return [next(places[mark]) for mark in ours]
