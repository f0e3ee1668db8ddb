"""Runs a weightless copy of the model (a ghost), to see what its blocks pass on and in which shapes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from sennit.core.torch_private import tree_leaves, tree_map_only
from sennit.model.block_calls import BlockCalls, Handler, Leave
from sennit.model.structure import find_block_lists
from sennit.model.towers import modules_in_towers
from sennit.probe.dataflow import Flow, trace, without_values
from sennit.probe.ghost import SHAPE_ONLY, SkipMatmuls, ghost_of, use_portable_attention
from sennit.probe.rule import trial

LONG = 1024
"""From this length of a row on, attention itself would take too much of the ghost's time and memory."""


class StageProbe:
    """Every rank has one, and finds the same without communicating."""

    def __init__(self, skeleton: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self._ghost = ghost_of(skeleton, device, dtype)
        self._device = device
        self._dtype = dtype
        # Flash attention needs a GPU and 16 bits, and a trace cannot see into it or into flex attention.
        use_portable_attention(self._ghost, SHAPE_ONLY)
        self._training: bool | None = None
        paths = {module: path for path, module in skeleton.named_modules()}
        # A tower runs only for some batches, so it cannot be cut into stages.
        in_towers = modules_in_towers(skeleton)
        always_run = [blocks for blocks in find_block_lists(skeleton) if blocks[0] not in in_towers]
        lists = [(blocks, sum(p.numel() for b in blocks for p in b.parameters())) for blocks in always_run]
        # A small list, such as the layers of a head, stays whole on the stage that needs it.
        large = [blocks for blocks, size in lists if 4 * size >= max(size for _, size in lists)]
        self.blocks = BlockCalls(self._ghost, {paths[block] for blocks in large for block in blocks})

    def trace(self, inputs: Mapping[str, Any], training: bool) -> Flow:
        with self._running(inputs, training) as ready:
            return trace(self._ghost, self.blocks, ready)

    def outputs(self, inputs: Mapping[str, Any], training: bool, flow: Flow) -> dict[str, Any]:
        """Like `flow.outputs`, for inputs of other sizes. Of blocks that are alike, only the first runs."""
        linked = {block for link in flow.hidden_links() for block in link}
        outputs: dict[str, Any] = {}
        seen: dict[Any, Any] = {}

        def run_block(path: str, run: Any, arguments: Any) -> Any:
            kind = type(self._ghost.get_submodule(path)), signature([flow.outputs.get(path), arguments])
            key = path if path in linked else kind
            if key not in seen:
                seen[key] = run()
            outputs[path] = without_values(seen[key])
            if len(outputs) == len(flow.outputs):
                raise Leave
            return seen[key]

        with self._running(inputs, training) as ready, self.blocks.handled_by(run_block):
            self._ghost(**ready)
        return outputs

    @trial
    def runs_as_stage(self, inputs: Mapping[str, Any], call_block: Handler) -> None:
        """Whether the model's code before a stage's first block does without the values that the stage lacks."""
        with self._running(inputs, True) as ready, self.blocks.handled_by(call_block):
            self._ghost(**ready)

    @contextmanager
    def _running(self, inputs: Mapping[str, Any], training: bool) -> Iterator[dict[str, Any]]:
        def prepare(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None, copy=True)

        ready = tree_map_only(torch.Tensor, prepare, dict(inputs))
        if any(leaf.ndim == 2 and leaf.shape[1] >= LONG for leaf in tree_leaves(ready) if torch.is_tensor(leaf)):
            use_portable_attention(self._ghost, SHAPE_ONLY, keep=())
        if self._training is not training:
            self._training = self._ghost.train(training).training
        devices = [self._device] if self._device.type == "cuda" else []
        with torch.no_grad(), torch.random.fork_rng(devices=devices), SkipMatmuls():
            yield ready


def signature(values: Any, sizes: bool = True) -> str:
    """Equal for values that differ only in their tensors' contents or, without `sizes`, also in their lengths."""

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return (tuple(leaf.shape) if sizes else leaf.ndim), leaf.dtype
        return leaf if isinstance(leaf, bool) else type(leaf)

    return repr([describe(leaf) for leaf in tree_leaves(values)])
