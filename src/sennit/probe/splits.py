"""Whether a module gives the same when tensor parallelism splits it.

It runs whole and split, with random weights, and outputs and gradients are compared. Threads stand in for the ranks.
"""

import copy
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from sennit.core.collectives import Peers
from sennit.core.thread_peers import run_on_threads
from sennit.core.torch_private import tree_leaves, tree_map_only
from sennit.probe.rule import Unfit, attempt, trial

if TYPE_CHECKING:
    from sennit.parallel.tensor.split import ModuleSplit

Call = tuple[tuple[Any, ...], dict[str, Any]]
TOLERANCE = 1e-4


@dataclass
class _Result:
    outputs: list[torch.Tensor]
    input_gradients: list[torch.Tensor | None]
    gradients: dict[str, torch.Tensor | None]


@trial
def first_split_that_works(module: nn.Module, call: Call, splits: Iterable["ModuleSplit"], ranks: int) -> "ModuleSplit":
    """The first split that gives the whole module's outputs and gradients, with its `partial` filled in."""
    splits = list(splits)
    if not splits:
        raise Unfit(f"{ranks} does not divide its width")
    if any(isinstance(value, MutableMapping) for value in (*call[0], *call[1].values())):
        raise Unfit("it may share state with other layers")
    generator = torch.Generator().manual_seed(0)
    values = {name: _random_like(parameter, generator) for name, parameter in module.named_parameters()}
    call = tree_map_only(torch.Tensor, lambda tensor: _with_noise(tensor, generator), call)
    # A split matrix's gradient is as large as the matrix, and a fault in it shows in the inputs' gradients too.
    unwatched = {name for name in splits[0].slices if values[name].ndim > 1}
    unsplit = attempt(_run, _with_values(module, values, unwatched), call, None)
    if not unsplit:
        raise Unfit(f"it cannot be run by itself ({unsplit.error!r})")
    whole = unsplit.evidence

    def run_rank(split: "ModuleSplit", peers: Peers) -> _Result:
        own = {name: cut.take(values[name], dim, peers.index, ranks) for name, (dim, cut) in split.slices.items()}
        part = _with_values(module, values | own, unwatched)
        split.install(part, peers)
        with _RefuseEmptyAttention():
            return _run(part, call, whole)

    @trial
    def works(split: "ModuleSplit") -> frozenset[str]:
        return _compare(whole, run_on_threads(partial(run_rank, split), ranks), split)

    for split in splits:
        if verdict := works(split):
            return replace(split, partial=verdict.evidence)
    raise Unfit(f"it does not run when split ({verdict.error!r})" if verdict.crashed else verdict.reason)


def _random_like(parameter: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Every row is the one above moved on by one place, so that a large matrix costs no memory."""
    shape = parameter.shape
    numbers = torch.randn(sum(shape) + 1, generator=generator, dtype=torch.float32)
    return (numbers * max(shape) ** -0.5 if len(shape) > 1 else numbers * 0.5).as_strided(shape, (1,) * len(shape))


def _with_noise(tensor: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    if not tensor.is_floating_point():
        return tensor.detach()
    return tensor.detach().float() + torch.randn(tensor.shape, generator=generator, dtype=torch.float32)


def _with_values(module: nn.Module, values: dict[str, torch.Tensor], unwatched: set[str]) -> nn.Module:
    memo: dict[int, Any] = {
        id(parameter): nn.Parameter(values[name], name not in unwatched)
        for name, parameter in module.named_parameters()
    }
    for buffer in module.buffers():
        value = torch.ones_like(buffer, device="cpu") if buffer.is_meta else buffer.cpu()
        memo[id(buffer)] = value.float() if value.is_floating_point() else value
    return copy.deepcopy(module, memo).eval()


@torch.enable_grad()
def _run(module: nn.Module, call: Call, whole: _Result | None) -> _Result:
    leaves = tree_map_only(torch.Tensor, lambda tensor: tensor.clone().requires_grad_(tensor.is_floating_point()), call)
    args, kwargs = tree_map_only(torch.Tensor, torch.clone, leaves)
    outputs = [output for output in tree_leaves(module(*args, **kwargs)) if isinstance(output, torch.Tensor)]
    outputs = [outputs[0], *(output for output in outputs[1:] if not _is_attention_map(output))]
    if whole and [output.shape for output in outputs] != [output.shape for output in whole.outputs]:
        raise Unfit("its output has another shape when split")
    generator = torch.Generator().manual_seed(1)
    reached = [output for output in outputs if output.requires_grad]
    torch.autograd.backward(reached, [torch.randn(out.shape, generator=generator, dtype=out.dtype) for out in reached])
    inputs = [leaf.grad for leaf in tree_leaves(leaves) if isinstance(leaf, torch.Tensor)]
    return _Result(outputs, inputs, {name: parameter.grad for name, parameter in module.named_parameters()})


def _is_attention_map(output: torch.Tensor) -> bool:
    """Attention also returns its probabilities, for display. A rank has those of its own heads."""
    return output.ndim == 4 and output.is_floating_point() and bool(((output >= 0) & (output <= 1)).all())


class _RefuseEmptyAttention(TorchFunctionMode):
    """A wrong guess can leave attention with no key heads. torch 2.11 then divides by zero, which kills the process."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.scaled_dot_product_attention and any(0 in each.shape for each in args[:3]):
            raise Unfit("it has no heads left when split")
        return func(*args, **kwargs or {})


def _compare(whole: _Result, parts: list[_Result], split: "ModuleSplit") -> frozenset[str]:
    """Returns the parameters whose gradients have to be summed."""
    every = [*whole.input_gradients, *whole.gradients.values()]
    # Some gradients, such as that of a key's bias, are rounding noise around zero.
    floor = 1e-2 * max((float(gradient.norm()) for gradient in every if gradient is not None), default=0.0)
    for part in parts:
        if not all(_is_close(*pair, 0.0) for pair in zip(part.outputs, whole.outputs, strict=True)):
            raise Unfit("its output differs when split")
        if not all(_is_close(*pair, floor) for pair in zip(part.input_gradients, whole.input_gradients, strict=True)):
            raise Unfit("the gradient of its input differs when split")
    summed = set()
    for name, expected in whole.gradients.items():
        shares = [share for part in parts if (share := part.gradients[name]) is not None]
        if expected is None and not shares:
            continue
        if expected is None or len(shares) < len(parts):
            is_right = False
        elif name in split.slices:
            dim, cut = split.slices[name]
            wanted = [cut.take(expected, dim, index, len(parts)) for index in range(len(parts))]
            is_right = all(_is_close(*pair, floor) for pair in zip(shares, wanted, strict=True))
        elif all(torch.equal(share, shares[0]) and _is_close(share, expected, floor) for share in shares):
            is_right = True
        else:
            is_right = _is_close(torch.stack(shares).sum(dim=0), expected, floor)
            summed.add(name)
        if not is_right:
            raise Unfit(f"the gradient of its {name} differs when split")
    return frozenset(summed)


def _is_close(got: torch.Tensor | None, expected: torch.Tensor | None, floor: float) -> bool:
    if got is None or expected is None:
        return got is expected
    got = got.detach().float()
    expected = expected.detach().float()
    return bool((got - expected).norm() <= TOLERANCE * (expected.norm() + floor))
