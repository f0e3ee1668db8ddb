"""`sennit prune`."""

from typing import Annotated

from cyclopts import Parameter

from sennit.data.options import DataOptions
from sennit.pruning.run import run_pruning
from sennit.pruning.settings import PruneJob, PruneSettings
from sennit.train.settings import TrainOptions

DEFAULT_DATA_OPTIONS = DataOptions()
DEFAULT_OPTIONS = TrainOptions()


def prune(
    settings: Annotated[PruneSettings, Parameter(name="*")],
    *,
    data_options: Annotated[
        DataOptions, Parameter(name="*", group="Data options", negative=None)
    ] = DEFAULT_DATA_OPTIONS,
    options: Annotated[
        TrainOptions, Parameter(name="*", group="Engine options (those for training alone are refused)")
    ] = DEFAULT_OPTIONS,
) -> None:
    """Score an MoE model's experts on your data, show held-out loss against size, and write a model with fewer."""
    run_pruning(PruneJob(settings, options, data_options))
