"""What a release offered is still there. Additions pass; a removal, a move or another default fails.

The exception is another default that `CHANGELOG.md` has a row for, with the old value and the new one.

A fixture is the output of `tests/helpers/interface.py` under its release, and is never edited to make this pass.
"""

import re
from pathlib import Path

import pytest

import interface
import sennit

ROOT = Path(__file__).parents[2]
FIXTURES = Path(__file__).parents[1] / "fixtures"


def broken_promises(release):
    today = interface.describe()
    lines = (FIXTURES / f"interface-{release}.txt").read_text().splitlines()
    promised = dict(line.split(": ", 1) for line in lines)
    broken = {name: (promise, today.get(name)) for name, promise in promised.items() if today.get(name) != promise}
    broken = {name: change for name, change in broken.items() if not is_in_changelog(name, *change)}
    # Every call that gave a required argument still works once that has a default.
    broken = {name: (old, new) for name, (old, new) in broken.items() if not _has_become_optional(old, new)}
    # A new argument that has no default breaks every call that exists.
    required = [name for name in today.keys() - promised.keys() if today[name].endswith("required")]
    owners = {_owner(name) for name in promised}
    return broken | {name: (None, today[name]) for name in required if _owner(name) in owners}


def _has_become_optional(promised, today):
    return promised.endswith("required") and str(today).startswith(promised.removesuffix("required") + "= ")


def is_in_changelog(name, promised, today):
    """A row begins: | `--flag` or `keyword` | `old default` | `new default` |"""
    for row in (ROOT / "CHANGELOG.md").read_text().splitlines():
        if found := re.match(r"\| (.*?) \| `(.*?)` \| `(.*?)` \|", row):
            options, old, new = re.findall("`(.*?)`", found[1]), found[2], found[3]
            is_named = any(name.endswith((f" {each}", f"(**{each})", f"({each})")) for each in options)
            defaults = [str(each).rpartition("= ")[2].strip("'") for each in (promised, today)]
            if is_named and defaults == [old, new]:
                return True
    return False


def _owner(name):
    return name.partition("(")[0] if "(" in name else name.rpartition(" ")[0]


def test_names_arguments_defaults_and_flags_are_kept():
    assert broken_promises("db1f3cf") == {}


@pytest.mark.parametrize(
    ("replacement", "broken"),
    [
        (lambda self, batch, *, local=False, new=None: None, []),
        (lambda self, batch, *, local=True: None, ["local"]),
        (lambda self, batch: None, ["local"]),
        (lambda self, batch, *, local=False, new: None, ["new"]),
        (lambda self, new=None, batch=None, *, local=False: None, ["batch"]),
    ],
)
def test_only_additions_go_unnoticed(monkeypatch, replacement, broken):
    monkeypatch.setattr(sennit.Engine, "step", replacement)
    assert list(broken_promises("db1f3cf")) == [f"sennit.Engine.step({name})" for name in broken]
