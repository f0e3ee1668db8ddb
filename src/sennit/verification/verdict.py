"""What a check found, and how it is shown."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

TOLERANCE, FLOOR = 2e-4, 1e-3
ROUNDING_SPREAD = 30
"""How many times one process's difference from itself a layout's may be, and still be put down to rounding."""


class Gap(NamedTuple):
    """In the 2-norm."""

    difference: float
    size: float


@dataclass(frozen=True)
class Row:
    """The worst case of one quantity, over all steps."""

    quantity: str
    error: float
    """Relative to the one-process value. Up to `TOLERANCE` is equal."""
    tensor: str
    step: str


def worst(quantity: str, step: str, gaps: Mapping[str, Gap]) -> Row:
    floor = FLOOR * max(gap.size for gap in gaps.values())
    errors = {name: gap.difference / (gap.size + floor or 1) for name, gap in gaps.items()}
    errors = {name: math.inf if math.isnan(error) else error for name, error in errors.items()}
    name = max(errors, key=errors.__getitem__)
    return Row(quantity, errors[name], name, step)


def summarise(rows: Iterable[Row]) -> tuple[Row, ...]:
    """A fault spreads to other tensors in later steps, so the first step that fails is the one to show."""
    kept: dict[str, Row] = {}
    for row in rows:
        earlier = kept.setdefault(row.quantity, row)
        if TOLERANCE >= earlier.error < row.error:
            kept[row.quantity] = row
    return tuple(kept.values())


@dataclass(frozen=True)
class Verdict:
    """True if the layout gave one process's result."""

    subject: str
    rows: tuple[Row, ...]
    own_error: float | None = None
    """How far one process is from itself when only the order of its sums changes. Measured if a row fails."""
    notes: tuple[str, ...] = ()

    @property
    def outcome(self) -> Literal["equal", "different", "ill-conditioned"]:
        error = max(row.error for row in self.rows)
        if error <= TOLERANCE:
            return "equal"
        own = self.own_error or 0
        return "ill-conditioned" if own > TOLERANCE and error <= ROUNDING_SPREAD * own else "different"

    def __bool__(self) -> bool:
        return self.outcome == "equal"

    def as_dict(self) -> dict[str, Any]:
        """For JSON, which has no infinity: an error that is not finite is None."""
        rows = [asdict(row) | {"error": _finite(row.error)} for row in self.rows]
        plain = {"outcome": self.outcome, "tolerance": TOLERANCE, "own_error": _finite(self.own_error)}
        return asdict(self) | plain | {"rows": rows}

    def __str__(self) -> str:
        lines = [self.subject, *self.notes, "", f"{'':<14}{'error':<10}{'':<6}worst in"]
        for row in self.rows:
            where = ", ".join(filter(None, (row.tensor, row.step)))
            lines.append(f"{row.quantity:<14}{row.error:<10.1e}{'ok' if row.error <= TOLERANCE else 'FAIL':<6}{where}")
        verdicts = {
            "equal": f"Equal: this layout gives one process's result, to {TOLERANCE:.0e}.",
            "different": "Different: this layout does not give one process's result. Do not train with it.",
            "ill-conditioned": f"Ill-conditioned: one process differs from itself by {self.own_error or 0:.1e} when "
            "only the order of its sums changes. The layout is not to blame, and this check cannot prove it right.",
        }
        return "\n".join([*lines, "", verdicts[self.outcome]])


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
