"""`sennit verify`."""

import json as json_format
from typing import Annotated

from cyclopts import Parameter

from sennit.core.launch import start_server
from sennit.core.layout import Layout
from sennit.train.settings import TrainOptions, parse_overrides

DEFAULT_OPTIONS = TrainOptions()


def verify(
    model: str,
    *,
    nproc: int,
    full: bool = False,
    json: bool = False,
    revision: str | None = None,
    override: tuple[str, ...] = (),
    trust_remote_code: bool = False,
    options: Annotated[TrainOptions, Parameter(name="*", group="Engine options")] = DEFAULT_OPTIONS,
) -> int:
    """Check that a layout gives one process's loss, gradients and weights. Exits with 0 if it does, and 1 if not.

    It checks in fp32, then in the run's own precision, and on this machine's GPUs if it has any.

    Parameters
    ----------
    model
        A Hub name or a folder. Only its config is read, and the model is shrunk.
    nproc
        Ranks to start on this machine.
    full
        Use the real model and its weights. Rank 0 also holds a whole copy.
    json
        Print the result as JSON.
    revision
        The model's branch, tag or commit on the Hub.
    override
        KEY=VALUE to change in the model's config. Repeat the flag for more.
    trust_remote_code
        Run the Python code that comes with the model.
    """
    Layout.of(nproc, options)
    overrides = parse_overrides(override)
    start_server(["sennit.verification"])
    import torch

    from sennit import verification

    keywords = options.keywords("cuda" if torch.cuda.is_available() else "cpu")
    keywords |= {"revision": revision, "overrides": overrides}
    verdict = verification.verify(model, nproc=nproc, full=full, trust_remote_code=trust_remote_code, **keywords)
    print(json_format.dumps(verdict.as_dict(), indent=2) if json else verdict)
    return 0 if verdict else 1
