"""Finds what each block keeps for backward, from short runs of the model's ghost."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from sennit.core.torch_private import tree_leaves
from sennit.core.world import HOST
from sennit.model.block_calls import BlockCalls
from sennit.model.documents.documents import Documents
from sennit.model.documents.mixers import Mixer
from sennit.model.documents.runner import DocumentRunner
from sennit.model.patches import Forward, Patch, around_forward
from sennit.model.structure import find_experts, is_within
from sennit.probe.ghost import PORTABLE, SkipMatmuls, example_inputs, ghost_of, use_portable_attention
from sennit.probe.norms import find_plain_norms
from sennit.probe.stages import signature

OUTSIDE = ""
SHORT = 64
"""The runs are one, two and three times this long. Linear attention fills its rows up to a multiple of it."""


@dataclass(frozen=True)
class Kept:
    choices: int
    """The experts that a token goes to."""
    whole: float
    """Bytes for one row, outside the modules that TP splits. The next two are also bytes for one row."""
    split: float
    """Inside the modules that TP splits."""
    widest: float
    """The largest tensor. Backward needs room for gradients of that size."""
    mixed: float = 0
    """Inside the mixers, which get whole rows whatever `cp` is. It is in neither `whole` nor `split`."""
    mask: float = 0
    """A mask with an entry for each pair of tokens, as attention keeps it."""


def measure(
    model: Any,
    blocks: Sequence[str],
    split: Sequence[str],
    length: int,
    dtype: torch.dtype,
    device: str,
    mixers: Mapping[str, Mixer] | None,
) -> dict[str, Kept]:
    """For each block that runs, in their order, and for `OUTSIDE`. `split` names the modules that TP splits.

    `mixers` are given if the rows will run by document.
    """
    ghost = ghost_of(model, HOST, dtype).train()
    use_portable_attention(ghost)
    for path, *_ in find_plain_norms(model) if device == "cuda" else ():
        around_forward(ghost.get_submodule(path), Patch.KERNEL, _fused_norm)
    config = model.config.get_text_config()
    chunk = getattr(config, "chunk_size", None) or getattr(config, "mamba_chunk_size", None) or SHORT
    lengths = min(chunk, max(1, length // 3)) * np.arange(1, 4)
    mixing = mixers or {}
    meter = _Meter(ghost, blocks, split, list(mixing), None if mixers is None else DocumentRunner(ghost, mixers))
    attention = _FusedAttention() if device == "cuda" else nullcontext()
    with torch.enable_grad(), torch.random.fork_rng(devices=[]), SkipMatmuls(), attention:
        runs = [meter.run(int(each)) for each in lengths]
    # Attention that is not fused keeps scores that grow with the square of the length.
    blend = np.linalg.solve(np.vander(lengths.astype(float), 3).T, [length**2, length, 1])
    totals = {path: (blend @ [run[path] for run in runs]).clip(0).round().tolist() for path in runs[0]}
    # Attention by document grows only with the length, though not evenly while a row is about as long as a window.
    for path, sizes in totals.items() if mixers is not None else ():
        scaled = [size * length / int(lengths[-1]) for size in runs[-1][path]]
        # Only a mixer that keeps scores grows faster.
        linear = 2 if sizes[3] > 1.1 * scaled[3] else 4
        sizes[:linear] = scaled[:linear]
    # Rows may be padded or packed. Only flash attention and attention by document then do without a mask.
    is_masked = mixers is None and model.config._attn_implementation in PORTABLE
    masked = {
        block for block in blocks if is_masked or any(is_within(p, block) and mixing[p].takes_mask for p in mixing)
    }
    masks = {path: length**2 * dtype.itemsize * (path in masked) for path in totals}
    return {path: Kept(meter.choices.get(path, 0), *sizes, mask=masks[path]) for path, sizes in totals.items()}  # type: ignore[misc]


class _Meter:
    def __init__(
        self,
        ghost: nn.Module,
        blocks: Sequence[str],
        split: Sequence[str],
        mixers: Sequence[str],
        runner: DocumentRunner | None,
    ) -> None:
        self._ghost = ghost
        self._blocks = BlockCalls(ghost, blocks)
        self._runner = runner
        self.choices: dict[str, int] = {}
        self._path = OUTSIDE
        self._shared_inputs: dict[int, Any] = {}
        self._saved: dict[str, dict[int, tuple[Any, str]]] = {}
        self._is_split = self._is_mixing = False
        for module in map(ghost.get_submodule, mixers):
            module.register_forward_pre_hook(lambda *_: setattr(self, "_is_mixing", True))
            module.register_forward_hook(lambda *_: setattr(self, "_is_mixing", False))
        for module in map(ghost.get_submodule, split):
            module.register_forward_pre_hook(self._enter, with_kwargs=True)
            module.register_forward_hook(lambda *_: setattr(self, "_is_split", False))
        for experts in find_experts(ghost).values():
            experts.register_forward_pre_hook(self._note_choices, with_kwargs=True)

    def run(self, length: int) -> dict[str, list[int]]:
        self._saved = {OUTSIDE: {}}
        first_of_kind: dict[Any, tuple[str, Any]] = {}

        def run_block(path: str, run: Callable[[], Any], arguments: Any) -> Any:
            block = self._ghost.get_submodule(path)
            kind = signature(arguments), *((name, p.shape, p.requires_grad) for name, p in block.named_parameters())
            if kind not in first_of_kind:
                self._path = path
                self._saved[path] = {}
                first_of_kind[kind] = (path, run())
                self._path = OUTSIDE
                # Masks and RoPE's angles are the same tensors in every block.
                for address in list(_storages(arguments))[1:]:
                    self._saved[path].pop(address, None)
            twin, output = first_of_kind[kind]
            self._saved[path] = self._saved[twin]
            self.choices[path] = self.choices.get(twin, 0)
            return output

        inputs = example_inputs(self._ghost) | {"input_ids": torch.ones(1, length, dtype=torch.int64)}
        by_document = self._runner.running(Documents([[length]], length)) if self._runner else nullcontext()
        with self._blocks.handled_by(run_block), saved_tensors_hooks(self._note, lambda _: _), by_document:
            self._ghost(**inputs)
        return {path: _totals(list(saved.values())) for path, saved in self._saved.items()}

    def _note(self, tensor: Tensor) -> Tensor:
        for address, storage in _storages(tensor).items():
            is_split = self._is_split and address not in self._shared_inputs
            kind = "mixed" if self._is_mixing else "split" if is_split else "whole"
            self._saved[self._path].setdefault(address, (storage, kind))
        return tensor.detach()

    def _enter(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self._is_split = True
        self._shared_inputs = _storages((args, kwargs))

    def _note_choices(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        self.choices[self._path] = (args[1] if len(args) > 1 else kwargs["top_k_index"]).shape[-1]


def _storages(values: Any) -> dict[int, Any]:
    storages = (leaf.untyped_storage() for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return {storage.data_ptr(): storage for storage in storages}


def _totals(saved: list[tuple[Any, str]]) -> list[int]:
    whole, split, mixed = (
        [each.nbytes() for each, its in saved if its == kind] for kind in ("whole", "split", "mixed")
    )
    return [sum(whole), sum(split), max(whole + split + mixed, default=0), sum(mixed)]


def _fused_norm(own: Forward, /, *args: Any, **kwargs: Any) -> Any:
    return _FusedNorm.apply(*args) if len(args) == 1 and not kwargs else own(*args, **kwargs)


class _FusedNorm(torch.autograd.Function):
    """On a GPU an RMS norm keeps only its input."""

    @staticmethod
    def forward(ctx: Any, input: Tensor) -> Tensor:
        ctx.save_for_backward(input)
        return torch.zeros_like(input)


class _FusedAttention(TorchFunctionMode):
    """A GPU has a fused kernel for cases where the CPU has none. It keeps only its inputs and its output."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _Attend.apply(*args[:3]) if func is F.scaled_dot_product_attention else func(*args, **kwargs or {})


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, heads, length, _ = query.shape
        output = query.new_zeros(rows, length, heads, value.shape[-1]).transpose(1, 2)
        ctx.save_for_backward(query, key, value, output)
        return output
