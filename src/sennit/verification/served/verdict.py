"""What the check of a server found, and how it is shown."""

from dataclasses import asdict, dataclass, field
from textwrap import fill
from typing import Any, Literal

Cause = Literal["base model", "experts left out", "other weights", "routes", "chat template", "stop token"]


@dataclass(frozen=True)
class Finding:
    cause: Cause
    explanation: str


@dataclass
class ServedVerdict:
    """The parts of the check each add what they have measured."""

    program: str
    name: str
    places: int = 0
    """How many new tokens were compared."""
    largest_difference: float = 0.0
    mean_difference: float = 0.0
    mean_bound: float | None = None
    """The mean difference that rounding explains. None if the difference is too small to need explaining."""
    bits: int = 32
    other_routes: float | None = None
    """The share of the routers' choices that differ. None if the server gives no routes."""
    checked: list[str] = field(default_factory=list)
    """Sentences on what else was compared, or could not be."""
    findings: list[Finding] = field(default_factory=list)

    @property
    def outcome(self) -> str:
        if self.findings:
            return "different"
        return "equal" if self.mean_bound is None else "equal within rounding"

    def __bool__(self) -> bool:
        return not self.findings

    def as_dict(self) -> dict[str, Any]:
        return {"verdict": self.outcome, **asdict(self)}

    def __str__(self) -> str:
        lines = [
            f"{self.program} serves {self.name!r}.",
            f"Log-probabilities at {self.places} tokens differ by {self.mean_difference:.1e} on average, and by at "
            f"most {self.largest_difference:.1e}.",
        ]
        if self.mean_bound is not None:
            lines.append(f"Rounding to {self.bits} bits explains an average of up to {self.mean_bound:.1e}.")
        if self.other_routes is not None:
            lines.append(f"{self.other_routes:.1%} of the routers' choices differ.")
        lines += [*self.checked, "", f"Verdict: {self.outcome}."]
        for finding in self.findings:
            lines.append(
                fill(finding.explanation, 110, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
            )
        return "\n".join(lines)
