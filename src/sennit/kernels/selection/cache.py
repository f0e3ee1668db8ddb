"""Keeps verdicts on disk, one file each, by the GPU, the versions, the operation's shapes and the candidate."""

import hashlib
import json
import tempfile
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

import torch

from sennit.core.cache_folder import cache_folder
from sennit.kernels.selection.child import Job
from sennit.kernels.selection.trial import Verdict
from sennit.kernels.table import Gpu

PACKAGES = ("triton", "bitsandbytes", "sonic-moe")


def read_verdict(gpu: Gpu, job: Job) -> Verdict | None:
    try:
        return Verdict(**json.loads(_path(gpu, job).read_bytes()))
    except (OSError, ValueError, TypeError):
        return None


def write_verdict(gpu: Gpu, job: Job, verdict: Verdict) -> None:
    """Several ranks may write the same file. Where none can be written, the next run has its own trials."""
    if verdict.outcome == "not tried":
        return
    path = _path(gpu, job)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            json.dump(verdict._asdict(), draft)
        Path(draft.name).replace(path)


def _path(gpu: Gpu, job: Job) -> Path:
    key = repr((gpu, software(), job))
    return cache_folder() / "kernels" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


@cache
def software() -> str:
    """All that a verdict depends on besides the GPU: the versions, and the source of the kernels themselves."""
    versions = [str(torch.__version__), str(torch.version.cuda)]
    for package in PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{package} {metadata.version(package)}")
    digest = hashlib.sha256(repr(versions).encode())
    for source in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()
