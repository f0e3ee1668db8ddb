"""`sennit train`."""

from typing import Annotated

from cyclopts import Parameter

from sennit.train.run import run_training
from sennit.train.settings import Settings, TrainOptions

DEFAULT_OPTIONS = TrainOptions()


def train(
    settings: Annotated[Settings, Parameter(name="*")],
    *,
    options: Annotated[TrainOptions, Parameter(name="*", group="Engine options")] = DEFAULT_OPTIONS,
) -> None:
    """Train a Hugging Face model on a text file, and export it for from_pretrained."""
    run_training(settings, options)
