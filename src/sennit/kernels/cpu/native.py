"""Compiles the C files here for this processor on first use. Where there is no C compiler, PyTorch does its work."""

import ctypes
import hashlib
import logging
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from sennit.core.cache_folder import cache_folder

log = logging.getLogger("sennit")
FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fno-trapping-math", "-shared", "-fPIC")
TYPES = {torch.float32: "-DFLOAT32", torch.bfloat16: "-DBFLOAT16"}


@cache
def library(dtype: torch.dtype, name: str = "native") -> Any:
    """None if it cannot be built. `CC` names the compiler, and an empty `CC` asks for none."""
    compiler = os.environ.get("CC", "cc").split()
    capabilities = torch.cpu.get_capabilities()
    if not compiler:
        return None
    # torch's own choice of 512-bit vectors, which gcc would not make.
    command = [*compiler, *FLAGS, TYPES[dtype], *["-mprefer-vector-width=512"] * bool(capabilities.get("avx512_f"))]
    command += ["-ffp-contract=off"] * (name == "lean_adamw")
    source = Path(__file__).with_name(f"{name}.c")
    # A home folder may be shared by machines with other processors.
    digest = hashlib.sha256(repr((source.read_bytes(), command, sorted(capabilities.items()))).encode()).hexdigest()
    try:
        built = cache_folder() / f"native-{digest[:16]}.so"
        if not built.exists():
            built.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=built.parent) as draft:
                subprocess.run([*command, source, "-o", f"{draft}/so"], check=True, capture_output=True, timeout=120)
                os.replace(f"{draft}/so", built)
        return ctypes.CDLL(str(built))
    except (OSError, RuntimeError, subprocess.SubprocessError) as error:
        log.info("The CPU's fused kernels are not used: %s", error)
        return None


def takes(*tensors: Tensor) -> bool:
    dtype = tensors[0].dtype
    is_plain = all(type(each) in (Tensor, nn.Parameter) and each.is_cpu and each.dtype == dtype for each in tensors)
    return is_plain and dtype in TYPES and library(dtype) is not None


def call(name: str, dtype: torch.dtype, rows: int, width: int, *arguments: Tensor | int) -> None:
    """`dtype` is that of the kernel's `value`s."""
    run(getattr(library(dtype), name), rows, width, *arguments)


def run(kernel: Any, rows: int, width: int, *arguments: Tensor | int) -> None:
    """The caller vouches for each tensor's type, size and layout."""
    values = (each if isinstance(each, int) else each.data_ptr() for each in arguments)
    kernel(*map(ctypes.c_int64, (torch.get_num_threads(), rows, width, *values)))
