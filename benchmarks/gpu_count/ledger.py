"""Notes the FLOPs, bytes and launches of each kernel in a step, and keeps the time that an H100 would need at best."""

import sys
from collections import Counter
from types import SimpleNamespace

import torch
from hollow import is_ordinary, tensors_in, written_by
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

FLOPS, BANDWIDTH, LAUNCH, LINK = 650e12, 2.8e12, 5e-6, 350e9
"""What an H100 reaches in large bf16 GEMMs, in reading its memory, in small kernels, and over NVLink."""
NO_KERNEL = ("empty", "_unsafe_view", "lift_fresh", "_local_scalar_dense", "resize_", "record_stream")
READS_NO_VALUES = ("zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full")
OVERWRITES = ("copy_", "_foreach_copy_", "zero_", "fill_", "split_with_sizes_copy", "chunk_cat")
GATHERS = ("index_select", "index", "embedding", "gather")
SCATTERS = ("index_add_", "scatter_", "scatter_add_", "index_copy_", "index_put_")
MATMULS = ("mm", "addmm", "addmm_", "bmm", "baddbmm")
KERNELS = {"_grouped_mm": 2, "sort": 12, "topk": 2, "embedding_dense_backward": 12, "nonzero_static": 3}
"""For operators that launch several."""


def size(tensor: Tensor) -> int:
    """Bytes. A dimension that is only broadcast has none."""
    lengths = [length for length, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride or not length]
    return torch.Size(lengths).numel() * tensor.itemsize


class Ledger(TorchDispatchMode):
    def __init__(self, gpu, ranks: int) -> None:
        super().__init__()
        self.gpu, self.ranks = gpu, ranks
        self.seconds, self.calls = Counter(), Counter()
        """By the kernel or operator, and by the place in the code."""
        self.launches = 0
        self._now = self._link_is_free = 0.0
        self._sent = 0

    def note(self, name: str, flops: float, moved: float, launches: int = 1) -> None:
        self._pass(name, max(flops / FLOPS, moved / BANDWIDTH, launches * LAUNCH))
        self.launches += launches

    def _pass(self, name: str, seconds: float) -> None:
        self.seconds[f"{name} in {_caller()}"] += seconds
        self._now += seconds

    def all_to_all(self):
        """Call it once one has been started. Waiting for it takes whatever the kernels in between have not hidden."""
        done = self._link_is_free = max(self._link_is_free, self._now) + self._sent / LINK
        return SimpleNamespace(wait=lambda: self._pass("exposed all-to-all", max(0.0, done - self._now)))

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        given = tensors_in((args, kwargs))
        if any(type(each).__name__ != "FakeTensor" and not is_ordinary([each]) for each in given) and types:
            return NotImplemented
        result = operator(*args, **kwargs)
        self.calls[f"{name} in {_caller()}"] += 1
        is_free = operator.is_view or torch.Tag.inplace_view in operator.tags or any(map(name.__contains__, NO_KERNEL))
        if is_free or not is_ordinary(given):
            return result
        if any(self.gpu.place(each) == "device" for each in given + tensors_in(result)):
            self._charge(operator, name, args, kwargs, given, result)
        return result

    def _charge(self, operator, name, args, kwargs, given, result) -> None:
        if operator.namespace == "c10d":
            # ZeRO's collectives are taken to hide behind the blocks' work.
            self._sent = size(args[1]) * (1 - 1 / self.ranks) if "alltoall" in name else 0
            return self.note(name, 0, 0)
        written = written_by(operator, args, kwargs) or tensors_in(result)
        is_target = name in OVERWRITES or "out" in operator._overloadname or "grad_input" in operator._overloadname
        read = [each for each in given if not (is_target and any(each is other for other in written))]
        moved, flops, launches = sum(map(size, read + written)), 0, KERNELS.get(name, 1)
        if name in READS_NO_VALUES:
            moved = size(written[0])
        elif name in GATHERS:
            moved += size(written[0]) - size(given[0])
        elif name in SCATTERS:
            moved += 2 * (min(size(given[-1]), size(given[0])) - size(given[0]))
        elif name == "all_gather_copy_in":
            moved = 2 * sum(map(size, args[0]))
        elif name == "_fused_adamw_" and kwargs.get("grad_scale") is None:
            moved -= sum(map(size, args[1]))
        elif name in MATMULS:
            flops = 2 * args[-2].numel() * args[-1].shape[-1]
        elif name == "_grouped_mm":
            flops = 2 * args[0].numel() * args[1].shape[-1]
            launches = launches if self.gpu.capability[0] in (9, 10) else len(given[2])
        elif "scaled_dot_product" in name:
            is_backward = "backward" in name
            query = args[int(is_backward)]
            flops = 2 * query.numel() * query.shape[2] * (2.5 if is_backward else 1)  # Causal, so half the square.
        if name.startswith(("_foreach", "_fused")):
            launches = -(-len(args[0]) // 36)
        self.note(name, flops, moved, launches)

    def triton_launch(self, kernel, arguments: dict) -> None:
        """Each tensor moves once for each time that it is passed. A gathered row moves each time that it is read."""
        name, flops = kernel.__name__, 0
        moved = {key: sum(map(size, tensors_in(value))) for key, value in arguments.items()}
        if name == "matmul":
            rows, inner, width = len(arguments["result"]), arguments["INNER"], arguments["WIDTH"]
            # A tile is at least 16 wide and deep, however thin a LoRA factor is.
            flops = 2 * rows * max(16, width) * (inner + -(-(arguments["RANK"] or 0) // 16) * 16)
            moved["source"] = rows * inner * arguments["source"].itemsize
        elif name == "add_gradient":
            rows, height, width = len(arguments["slots"]), arguments["HEIGHT"], arguments["WIDTH"]
            flops = 2 * rows * max(16, height) * max(16, width)
            moved["left"], moved["right"] = (rows * each * arguments["left"].itemsize for each in (height, width))
            moved["gradient"] *= 1 if arguments["OVERWRITE"] else 2
        elif name in ("_gather", "_pack"):
            moved["source" if name == "_gather" else "hidden"] = moved["result" if name == "_gather" else "buffer"]
        self.calls[f"triton {name} in {_caller()}"] += 1
        self.note(f"triton {name}", flops, sum(moved.values()))


def _caller() -> str:
    """The nearest file of Sennit, transformers or FSDP, or else the autograd node that is running."""
    frame = sys._getframe()
    while (frame := frame.f_back) and frame.f_code.co_name != "_engine_run_backward":
        if any(each in frame.f_code.co_filename for each in ("/src/sennit/", "/transformers/", "/fsdp/", "/peft/")):
            return "/".join(frame.f_code.co_filename.split("/")[-2:])
    node = torch._C._current_autograd_node()
    return node.name() if node else "the script"
