"""Compiles an operation's Triton launches for a real card, with no GPU, as a launch there would specialise them."""

import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from sennit.kernels.experts import operation as experts
from sennit.kernels.table import Gpu


class Build(NamedTuple):
    kernel: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    uses_atomics: bool
    uses_tensor_cores: bool


def build_launches(operation, name, capability):
    """The kernels that the candidate of this name launches on the operation's cases. None of them runs."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.compiler import get_ptxas

    number = capability[0] * 10 + capability[1]
    driver = SimpleNamespace(
        get_current_device=lambda: number,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", number, 32),
    )
    triton.runtime.driver.set_active(driver)
    builds, run = {}, triton.JITFunction.run

    def build(kernel, *args, grid, warmup, **kwargs):
        code = run(kernel, *args, grid=grid, warmup=True, **kwargs)
        if code.hash not in builds:
            builds[code.hash] = _describe(kernel.__name__, code, get_ptxas(number).path)

    implementation = next(each for each in operation.candidates(Gpu("", capability)) if each.name == name).load()
    with (
        mock.patch.object(triton.JITFunction, "run", build),
        mock.patch.multiple(experts, TRIAL_TOKENS=64, TRIAL_WEIGHTS=1),
        # Large tensors need only their shapes.
        mock.patch.object(experts, "random_values", lambda _, dtype: partial(_unwritten, dtype)),
        mock.patch.object(
            experts, "_random_codes", lambda _, n, packing, __: _unwritten(torch.uint8, n, packing.nbytes)
        ),
        mock.patch.object(torch.nn.functional, "grouped_mm", _shape_of_grouped_mm),
    ):
        for case in operation.cases(torch.device("cpu")):
            case.run(implementation, operation.dtype)
    return list(builds.values())


def _unwritten(dtype, *shape, scale=1):
    return torch.empty(shape, dtype=dtype)


def _shape_of_grouped_mm(left, right, offs):
    return left.new_empty(*[len(offs)] * (right.ndim == 2), len(left), right.shape[-1])


def _describe(name, code, assembler):
    ptx = code.asm["ptx"]
    target = re.search(r"\.target (\w+)", ptx)[1]
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "kernel.ptx")).write_text(ptx)
        command = [assembler, "-v", "-arch", target, source, "-o", f"{folder}/kernel.o"]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    registers, spilled = (
        int(re.search(each, log)[1]) for each in (r"Used (\d+) registers", r"(\d+) bytes spill stores")
    )
    return Build(name, registers, spilled, code.metadata.shared, "tt.atomic" in code.asm["ttir"], "mma" in ptx)
