"""What a check found, and how it is shown."""

import math
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

TOLERANCE = 2e-4
FLOOR = 1e-3
ROUNDING_SPREAD = 30
"""How many times one process's difference from itself a layout's may be, and still be put down to rounding."""
ONE_ROUNDING = {"bf16": 2**-8, "fp16": 2**-11}
MULTIPLE = 4
"""How many times the unmodified model's own 16-bit error a layout's may be."""
COARSEST = 0.2
"""With more error of its own than this, a model's bound would come close to passing a doubled or lost gradient."""


class Gap(NamedTuple):
    """In the 2-norm."""

    difference: float
    size: float


@dataclass(frozen=True)
class Row:
    """The worst case of one quantity, over all steps."""

    quantity: str
    error: float
    """Relative to the one-process value. Up to `tolerance` is equal."""
    tensor: str
    step: str
    tolerance: float = TOLERANCE

    @property
    def excess(self) -> float:
        return self.error / self.tolerance


def relative_errors(gaps: Mapping[str, Gap]) -> dict[str, float]:
    floor = FLOOR * max(gap.size for gap in gaps.values())
    errors = {name: gap.difference / (gap.size + floor or 1) for name, gap in gaps.items()}
    return {name: math.inf if math.isnan(error) else error for name, error in errors.items()}


def typical_error(gaps: Mapping[str, Gap]) -> float:
    """The median. A weight that goes unused has no error, and no say."""
    return statistics.median([error for error in relative_errors(gaps).values() if error] or [0.0])


def rounding_bounds(own: Mapping[str, Gap], precision: str) -> dict[str, float]:
    """From the unmodified model's own gaps. One of those can be small by luck, so none counts for less than usual."""
    least = max(typical_error(own), ONE_ROUNDING[precision])
    errors = relative_errors(own)
    if least > COARSEST or math.inf in errors.values():
        return {}
    return {name: MULTIPLE * max(error, least) for name, error in errors.items()}


def worst(quantity: str, step: str, gaps: Mapping[str, Gap], bounds: Mapping[str, float] | None = None) -> Row:
    errors = relative_errors(gaps).items()
    rows = (Row(quantity, error, name, step, (bounds or {}).get(name, TOLERANCE)) for name, error in errors)
    return max(rows, key=lambda row: row.excess)


def summarise(rows: Iterable[Row]) -> tuple[Row, ...]:
    """A fault spreads to other tensors in later steps, so the first step that fails is the one to show."""
    kept: dict[str, Row] = {}
    for row in rows:
        earlier = kept.setdefault(row.quantity, row)
        if 1 >= earlier.excess < row.excess:
            kept[row.quantity] = row
    return tuple(kept.values())


@dataclass(frozen=True)
class Verdict:
    """True if the layout gave one process's result."""

    subject: str
    rows: tuple[Row, ...]
    own_error: float | None = None
    """How far one process is from itself when only its rounding changes. Measured if a row fails."""
    notes: tuple[str, ...] = ()
    checks: tuple[str, ...] = ()
    """What was run: the precision, the layout, the device and the back end."""

    @property
    def outcome(self) -> Literal["equal", "different", "ill-conditioned"]:
        failed = [row for row in self.rows if row.excess > 1]
        if not failed:
            return "equal"
        own = self.own_error or 0
        error = max(row.error for row in failed)
        return "ill-conditioned" if own > TOLERANCE and error <= ROUNDING_SPREAD * own else "different"

    def __bool__(self) -> bool:
        return self.outcome == "equal"

    def as_dict(self) -> dict[str, Any]:
        """For JSON, which has no infinity: an error that is not finite is None."""
        rows = [asdict(row) | {"error": _finite(row.error)} for row in self.rows]
        plain = {"outcome": self.outcome, "tolerance": TOLERANCE, "own_error": _finite(self.own_error)}
        return asdict(self) | plain | {"rows": rows}

    def __str__(self) -> str:
        width = max(14, *(len(row.quantity) + 2 for row in self.rows))
        lines = [self.subject, *(f"Checked in {check}." for check in self.checks), *self.notes, ""]
        lines.append(f"{'':<{width}}{'error':<10}{'allowed':<16}worst in")
        for row in self.rows:
            where = ", ".join(filter(None, (row.tensor, row.step)))
            mark = "FAIL" if row.excess > 1 else "ok"
            lines.append(f"{row.quantity:<{width}}{row.error:<10.1e}{row.tolerance:<10.1e}{mark:<6}{where}")
        is_rounded = any(row.tolerance != TOLERANCE for row in self.rows)
        rounded = f" In 16 bits it errs by at most {MULTIPLE} times as much as the model alone." * is_rounded
        verdicts = {
            "equal": f"Equal: this layout gives one process's result, to {TOLERANCE:.0e} in fp32.{rounded}",
            "different": "Different: this layout does not give one process's result. Do not train with it.",
            "ill-conditioned": f"Ill-conditioned: one process differs from itself by {self.own_error or 0:.1e} when "
            "only its rounding changes. The layout is not to blame, and this check cannot prove it right.",
        }
        return "\n".join([*lines, "", verdicts[self.outcome]])


def _finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
