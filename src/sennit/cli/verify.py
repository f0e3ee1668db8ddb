"""`sennit verify`."""

import json as json_format
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from sennit.core.launch import start_server
from sennit.core.layout import Layout
from sennit.errors import OptionError
from sennit.train.folder import RunFolder
from sennit.train.settings import TrainOptions, parse_overrides


@dataclass(frozen=True)
class ServerOptions:
    served: str | None = None
    """The address of a vLLM, SGLang or llama.cpp server that is to serve MODEL. Put any API key in SENNIT_API_KEY."""
    served_name: str | None = None
    """The server's name for the export, if it has several models or adapters."""
    served_bits: Literal[32, 16, 8, 4] = 16
    """The fewest bits that the server rounds weights to. Use 8 for FP8 or INT8, and 4 for 4 to 6 bits."""
    base: str | None = None
    """The model that a whole export was trained from. An adapter and a run's folder name their own."""
    prompt: tuple[str, ...] = ()
    """Text for the server to answer, best like the training data. Repeat the flag for more."""
    timeout: float = 120.0
    """The seconds that one answer of the server may take."""


DEFAULT_OPTIONS = TrainOptions()
NO_SERVER = ServerOptions()


def verify(
    model: str,
    *,
    nproc: int | None = None,
    full: bool = False,
    json: bool = False,
    revision: str | None = None,
    override: tuple[str, ...] = (),
    trust_remote_code: bool = False,
    options: Annotated[TrainOptions, Parameter(name="*", group="Engine options")] = DEFAULT_OPTIONS,
    server: Annotated[ServerOptions, Parameter(name="*", group="Checking a server")] = NO_SERVER,
) -> int:
    """Check that a layout gives one process's loss, gradients and weights. Exits with 0 if it does, and 1 if not.

    It checks in fp32, then in the run's own precision, and on this machine's GPUs if it has any.
    With --served, it checks instead that an inference server gives the log-probabilities of the export MODEL.

    Parameters
    ----------
    model
        A Hub name or a folder. Only its config is read, and the model is shrunk. With --served, an export.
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
    if server.served is not None:
        if nproc is not None or full or override or options != DEFAULT_OPTIONS:
            raise OptionError("--served checks an export, and no layout. Leave out --nproc and the layout's flags.")
        return _show(_check_server(model, server.served, server, revision, trust_remote_code), json)
    if nproc is None or server != NO_SERVER:
        raise OptionError("Give --nproc to check a layout. To check a server, give --served URL with its flags.")
    Layout.of(nproc, options)
    overrides = parse_overrides(override)
    start_server(["sennit.verification"])
    import torch

    from sennit import verification

    keywords = options.keywords("cuda" if torch.cuda.is_available() else "cpu")
    keywords |= {"revision": revision, "overrides": overrides}
    verdict = verification.verify(model, nproc=nproc, full=full, trust_remote_code=trust_remote_code, **keywords)
    return _show(verdict, json)


def _check_server(export: str, url: str, server: ServerOptions, revision: str | None, trust_remote_code: bool) -> Any:
    from sennit.verification.served import verify_served

    return verify_served(
        export,
        url,
        name=server.served_name,
        base=server.base or _model_of_run(export),
        bits=server.served_bits,
        prompts=server.prompt,
        timeout=server.timeout,
        revision=revision,
        trust_remote_code=trust_remote_code,
    )


def _model_of_run(export: str) -> str | None:
    """If this is a run's whole model, the one that the run began with, as long as that needs no download."""
    from huggingface_hub import snapshot_download

    from sennit.files.adapters import AdapterFolder

    path = Path(export).resolve()
    run = RunFolder(path.parent)
    options = run.stored_options() if path in (run.model, run.merged) and not AdapterFolder.at(path) else {}
    if not isinstance(name := options.get("model"), str) or options.get("from_scratch"):
        return None
    if not os.path.isdir(name):
        try:
            name = snapshot_download(name, revision=options.get("revision"), local_files_only=True)
        except (OSError, ValueError):
            return None
    return name if any(Path(name).glob("*.safetensors")) else None


def _show(verdict: Any, json: bool) -> int:
    print(json_format.dumps(verdict.as_dict(), indent=2) if json else verdict)
    return 0 if verdict else 1
