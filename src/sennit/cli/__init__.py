"""The `sennit` command. A command is one module here, and imports torch only once it runs."""

import io
import os
import sys
import time
from collections.abc import Sequence
from importlib.metadata import version

from cyclopts import App, CycloptsError, Parameter

from sennit.cli.bench import bench
from sennit.cli.config import read_config_flag
from sennit.cli.data import data
from sennit.cli.demo import demo
from sennit.cli.export import export
from sennit.cli.plan import plan
from sennit.cli.report import report
from sennit.cli.train import train
from sennit.cli.upcycle import upcycle
from sennit.cli.verify import verify
from sennit.errors import OptionError, SennitError

FAILED, MISUSED, INTERRUPTED = 1, 2, 130

app = App(
    name="sennit",
    help="Train Mixture-of-Experts and dense models across processes.",
    version=lambda: version("sennit"),
    default_parameter=Parameter(negative=()),
)
app.command(demo)
app.command(data)
app.command(train, config=read_config_flag)
app.command(export)
app.command(verify)
app.command(plan)
app.command(bench)
app.command(report)
app.command(upcycle)


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        # The user's rows are shown, and the terminal's encoding may lack their characters.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command, bound, _ = app.parse_args(arguments, print_error=False, exit_on_error=False)
        return command(*bound.args, **bound.kwargs) or 0
    except CycloptsError as error:
        _tell(error.__cause__ if isinstance(error.__cause__, SennitError) else error)
        return MISUSED
    except SennitError as error:
        _tell(error)
        return MISUSED if isinstance(error, OptionError) else FAILED
    except KeyboardInterrupt:
        _tell("Interrupted.")
        return INTERRUPTED


def _tell(message: object) -> None:
    if "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("LOCAL_RANK", "0") != "0":
        # torchrun stops every rank once one exits. Waiting lets this machine's first rank give the message, once.
        # A rank that is still here afterwards has an error of its own.
        time.sleep(10)
    print(f"sennit: {message}", file=sys.stderr, flush=True)
