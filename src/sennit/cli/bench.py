"""`sennit bench`."""

import json as json_format
import os
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

from sennit.bench.run import run_benchmark
from sennit.bench.settings import BenchSettings
from sennit.train.run import under_torchrun
from sennit.train.settings import TrainOptions

DEFAULT_OPTIONS = TrainOptions()


def bench(
    settings: Annotated[BenchSettings, Parameter(name="*")],
    *,
    json: bool = False,
    options: Annotated[TrainOptions, Parameter(name="*", group="Engine options")] = DEFAULT_OPTIONS,
) -> None:
    """Measure a layout's speed and memory on this machine, with random weights, beside stock transformers.

    Parameters
    ----------
    json
        Print the result as JSON.
    """
    result = run_benchmark(settings, options)
    if not under_torchrun() or os.environ["RANK"] == "0":
        print(json_format.dumps(asdict(result), indent=2) if json else result)
