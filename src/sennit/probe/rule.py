"""The one rule of all trials: a trial that cannot run never grants the faster or looser way.

So every trial is worded as a request for that way, such as "padding may be skipped". It returns to grant the request,
and raises `Unfit` to deny it. A model's own code can raise anything on the inputs that we guess, and that denies the
request too. This is the only file of the package that catches such errors.
"""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Generic, ParamSpec, TypeVar, cast

from sennit.errors import ModelError, SennitError

Evidence = TypeVar("Evidence")
Arguments = ParamSpec("Arguments")


class Unfit(Exception):
    """The trial has run, and this is why its answer is no."""


@dataclass(frozen=True)
class Verdict(Generic[Evidence]):
    """True only if the trial ran to its end."""

    _evidence: Evidence | None = None
    error: Exception | None = None

    def __bool__(self) -> bool:
        return self.error is None

    @property
    def evidence(self) -> Evidence:
        """What a trial that has passed found out."""
        assert self.error is None
        return cast(Evidence, self._evidence)

    @property
    def crashed(self) -> bool:
        """Whether the trial has shown nothing either way."""
        return self.error is not None and not isinstance(self.error, Unfit)

    @property
    def reason(self) -> str:
        """Why the request was denied, as a part of a sentence about the model."""
        return f"its trial fails ({self.error!r})" if self.crashed else str(self.error)

    def require(self, problem: str, advice: str) -> Evidence:
        """For a request that has no slower way to fall back on. A denial then refuses the model."""
        if isinstance(self.error, SennitError):
            raise self.error
        if self.error is not None:
            raise ModelError(f"{problem} ({type(self.error).__name__}: {self.error}). {advice}") from self.error
        return self.evidence


def attempt(run: Callable[Arguments, Evidence], *args: Arguments.args, **kwargs: Arguments.kwargs) -> Verdict[Evidence]:
    try:
        return Verdict(run(*args, **kwargs))
    except Exception as error:
        return Verdict(error=_without_frames(error))


def _without_frames(error: Exception) -> Exception:
    """A verdict may be kept for long, and a traceback would keep its callers' models and batches alive."""
    if not isinstance(error, Unfit) and not hasattr(error, "__notes__"):
        error.add_note("".join(traceback.format_tb(error.__traceback__, limit=-3)))
    error.__cause__ = error.__context__ = None
    return error.with_traceback(None)


def trial(run: Callable[Arguments, Evidence]) -> Callable[Arguments, Verdict[Evidence]]:
    """Makes a function return a verdict, whatever happens in it."""

    @wraps(run)
    def attempted(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Verdict[Evidence]:
        return attempt(run, *args, **kwargs)

    return attempted
