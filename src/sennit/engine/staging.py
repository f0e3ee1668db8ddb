"""Cuts a model into stages from a trace of its ghost, and says which weights each stage holds."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from sennit.engine.ghost import example_inputs, ghost_of, skipping_products
from sennit.engine.structure import find_block_lists
from sennit.errors import ModelError, SennitError
from sennit.hf.plans import SHAPE_ONLY, use_portable_attention
from sennit.layout import Layout
from sennit.moe.sharded import find_experts
from sennit.options import Options
from sennit.pipeline.blocks import Blocks, Leave
from sennit.pipeline.cut import Cut
from sennit.pipeline.trace import Flow, Inside, trace, without_values
from sennit.pipeline.visit import StageVisit, placeholder
from sennit.weights import Weight
from sennit.world import World
from sennit.zero.storage import master_dtype

HOST = torch.device("cpu")


class Probe:
    """Runs a ghost of the model. Every rank finds the same, with no message."""

    def __init__(self, skeleton: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self._ghost, self._device, self._dtype = ghost_of(skeleton, device, dtype), device, dtype
        # Flash attention needs a GPU and 16 bits, and a trace cannot see into it or into flex attention.
        use_portable_attention(self._ghost, SHAPE_ONLY)
        self._training: bool | None = None
        paths = {module: path for path, module in skeleton.named_modules()}
        lists = [
            (blocks, sum(p.numel() for b in blocks for p in b.parameters())) for blocks in find_block_lists(skeleton)
        ]
        # A small list, such as the layers of a head, stays whole on the stage that needs it.
        large = [blocks for blocks, size in lists if 4 * size >= max(size for _, size in lists)]
        self.blocks = Blocks(self._ghost, {paths[block] for blocks in large for block in blocks})

    def trace(self, inputs: Mapping[str, Any], training: bool) -> Flow:
        with self._running(inputs, training) as ready:
            return trace(self._ghost, self.blocks, ready)

    def outputs(self, inputs: Mapping[str, Any], training: bool, flow: Flow) -> dict[str, Any]:
        """Like `flow.outputs`, for inputs of other sizes. Of blocks that are alike, only the first runs."""
        linked = {
            block
            for user, sources in flow.uses.items()
            for source in sources
            if isinstance(source, Inside) and source.block != user
            for block in (source.block, user)
        }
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

    def rehearse(self, inputs: Mapping[str, Any], flow: Flow, mine: range) -> None:
        visit = StageVisit(torch.zeros(1), self.blocks, flow.outputs, mine, {}, [])
        with self._running(inputs, True) as ready:
            visit.run(lambda: self._ghost(**ready), lambda _: nullcontext())

    @contextmanager
    def _running(self, inputs: Mapping[str, Any], training: bool) -> Iterator[dict[str, Any]]:
        def prepare(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self._device, self._dtype if tensor.is_floating_point() else None, copy=True)

        ready = tree_map_only(torch.Tensor, prepare, dict(inputs))
        if self._training is not training:
            self._training = self._ghost.train(training).training
        devices = [self._device] if self._device.type == "cuda" else []
        with torch.no_grad(), torch.random.fork_rng(devices=devices), skipping_products():
            yield ready


def signature(values: Any, sizes: bool = True) -> str:
    """Equal for values that differ only in their tensors' contents or, without `sizes`, also in their lengths."""

    def describe(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return (tuple(leaf.shape) if sizes else leaf.ndim), leaf.dtype
        return leaf if isinstance(leaf, bool) else type(leaf)

    return repr([describe(leaf) for leaf in tree_leaves(values)])


class Survey:
    """A trace of the model, which serves any cut."""

    def __init__(self, skeleton: nn.Module, example: Mapping[str, Any] | None) -> None:
        self.skeleton, self.probe = skeleton, Probe(skeleton, HOST, torch.float32)
        self.inputs, name = example_inputs(skeleton) if example is None else example, type(skeleton).__name__
        advice = "Pass a small batch that it takes as example=, or use pp=1."
        with _refusing(f"{name} does not run on {list(self.inputs)}, so its stages cannot be found", advice):
            self.flow = self.probe.trace(self.inputs, training=True)


class Staging:
    """Made before any collective. Refuses a model that cannot be cut."""

    def __init__(self, survey: Survey, options: Options) -> None:
        skeleton, flow = survey.skeleton, survey.flow
        if not flow.outputs:
            name = type(skeleton).__name__
            raise ModelError(f"pp={options.pp}, but {name} runs no list of layers. Keep them in an nn.ModuleList.")
        self.ranks = options.pp
        self.cut = Cut(flow, options.stages, options.cut)
        for path in find_experts(skeleton):
            if not self._stages_around(path):
                raise ModelError(f"The experts {path} are in none of the layers that are cut into stages. Use pp=1.")
        for mine in self.cut.stages[1:]:
            with _refusing(f"{self.cut.blocks[mine.start]} cannot start a stage", "Give another cut, or use pp=1."):
                survey.probe.rehearse(survey.inputs, flow, mine)
        self._users = self.cut.parameter_users(flow)
        self._holders: dict[str, set[int]] = {}

    def holders(self, weight: Weight) -> set[int]:
        """The ranks of a pipeline that hold the weight. One that the trace did not see in use may be needed by any."""
        stages = self._users.get(weight.name, set()).union(*map(self._stages_around, weight.names))
        return {stage % self.ranks for stage in stages} or set(range(self.ranks))

    def place(self, weights: list[Weight], layout: Layout, world: World) -> None:
        """A weight that several stages hold, such as a tied embedding, gets the sum of their gradients."""
        self._holders = {weight.name: self.holders(weight) for weight in weights}
        lines = layout.groups("pp")
        shared = sorted({tuple(sorted(ranks)) for ranks in self._holders.values() if len(ranks) > 1})
        groups = {ranks: world.split([[line[rank] for rank in ranks] for line in lines]) for ranks in shared}
        for weight in weights:
            ranks = tuple(sorted(self._holders[weight.name]))
            weight.held = layout.stage(world.rank) in ranks
            if weight.held and ranks in groups:
                weight.is_copied_over(groups[ranks], summed=True)

    def fill_in(self, weights: list[Weight], device: torch.device, dtype: torch.dtype) -> None:
        """Code before the stage's first block still runs, so the weights that it reads keep their shapes."""
        for weight in (weight for weight in weights if not weight.held):
            shape = (0,) if all(map(self._stages_around, weight.names)) else weight.region.shape
            like = torch.empty(shape, dtype=weight.type_in_pass(dtype, master_dtype(weight, dtype)), device="meta")
            values = placeholder(like, device)
            weight.install(nn.Parameter(values, requires_grad=False) if weight.is_parameter else values)

    def running_on(self, rank: int, model: nn.Module, blocks: list[nn.Module]) -> list[nn.Module]:
        stages = {model.get_submodule(path): self.cut.stage_of[path] for path in self.cut.blocks}
        return [block for block in blocks if stages.get(block, rank) % self.ranks == rank]

    def check(self, flow: Flow) -> None:
        """For a kind of batch that the model was not cut with."""
        self.cut.check(flow)
        for name, stages in self.cut.parameter_users(flow).items():
            if not {stage % self.ranks for stage in stages} <= self._holders[name]:
                raise ModelError(f"With this batch, a stage needs {name} and lacks it. Pass one like it as example=.")

    def _stages_around(self, path: str) -> set[int]:
        parts = path.split(".")
        parents = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
        return {self.cut.stage_of[parent] for parent in parents if parent in self.cut.stage_of}


@contextmanager
def _refusing(problem: str, advice: str) -> Iterator[None]:
    try:
        yield
    except SennitError:
        raise
    except Exception as error:  # The model's own code can raise anything.
        raise ModelError(f"{problem} ({type(error).__name__}: {error}). {advice}") from error
