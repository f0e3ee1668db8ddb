"""Finds a model's mixers, by trial on its small twin.

The twin runs on a row, and then on that row's tail alone, with an attention that mixes nothing. A module that gives the
tail another result the second time mixes tokens itself.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from sennit.core.torch_private import tree_leaves, tree_map_only
from sennit.core.world import Group
from sennit.model.patches import Forward, Patch, wrap_forward
from sennit.model.rotary import length_dependent_rotaries
from sennit.model.structure import find_block_lists
from sennit.model.traits import training_keywords
from sennit.parallel.context.attention import LazyMask, Switch
from sennit.parallel.context.documents import Documents
from sennit.parallel.context.mixers import FORMULAS, Kind, Mixer, find_parts, learn

LENGTH, TAIL = 23, 13
"""No other dimension of a small model has these sizes."""
UNMIXED = "sennit_unmixed"
UNDERSTOOD = {"s_aux", "position_ids", "cache_position"}
"""The tensors that attention by document may be given beside its queries, keys and values."""
_noticed: ContextVar[set[str]] = ContextVar("noticed")


class Unfit(Exception):
    """Why a model cannot run document by document."""


class _Found(BaseException):
    """Ends a run at a new mixer. No `except Exception` in a model can catch it."""


def find_mixers(twin: Any) -> dict[Kind, Mixer]:
    """Patches `twin`, which is of no use afterwards."""
    search = _Search(twin)
    while True:
        try:
            search.compare()
            return search.mixers
        except _Found:
            continue


def sample_ids(twin: Any, rows: int, length: int) -> Tensor:
    """A small model's special tokens are its first and its last."""
    most = min(100, twin.get_input_embeddings().weight.shape[0])
    return torch.randint(3, most, (rows, length), generator=torch.Generator().manual_seed(0))


class _Search:
    def __init__(self, twin: Any) -> None:
        self._twin, self._switch, self.mixers = twin, Switch(twin), dict[Kind, Mixer]()
        self._outputs: list[Any] = []
        self._expected: Iterator[Any] | None = None
        rotaries = set(length_dependent_rotaries(twin))
        for path, kind, module in find_parts(twin):
            if not rotaries.isdisjoint(module.modules()):
                self.mixers[kind] = Mixer(kind[1] or kind[2])
            wrap_forward(module, Patch.CALLER, partial(partial, self._run_part, path, kind, module))
            for child in module.children():
                child.register_forward_pre_hook(lambda child, _: _noticed.get().add(f"ran {id(child)}"))
        paths = {module: path for path, module in twin.named_modules()}
        for block in (block for blocks in find_block_lists(twin) for block in blocks):
            block.register_forward_hook(lambda block, _, output: self._note(paths[block], output))

    def compare(self) -> None:
        ids = sample_ids(self._twin, 1, LENGTH)
        self._outputs, self._expected = [], None
        for start in (0, LENGTH - TAIL):
            inputs = {"input_ids": ids[:, start:], "position_ids": torch.arange(start, LENGTH)[None]}
            inputs |= {"attention_mask": torch.ones_like(ids[:, start:])} | training_keywords(self._twin)
            with self._switch.to(UNMIXED):
                self._note(type(self._twin).__name__, self._twin(**inputs).logits)
            self._expected = iter(self._outputs)

    def _note(self, path: str, output: Any) -> None:
        if self._is_new(output):
            raise Unfit(f"{path} mixes tokens outside any module of its own")

    def _is_new(self, output: Any) -> bool:
        """Keeps the whole row's output, or says whether the tail's differs from it."""
        if self._expected is None:
            self._outputs.append(tree_map_only(Tensor, _tail, output))
            return False
        ours, theirs = (
            [t for t in tree_leaves(each) if isinstance(t, Tensor)] for each in (output, next(self._expected))
        )
        return len(ours) != len(theirs) or not all(map(_is_close, ours, theirs))

    def _run_part(
        self, path: str, kind: Kind, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        _noticed.set(noticed := set())
        if mixer := self.mixers.get(kind):
            return (
                self._run_mixer(path, mixer, forward, args, kwargs) if self._expected is None else next(self._expected)
            )
        try:
            with _NoticeCounting():
                output = forward(*args, **kwargs)
        except Exception:  # It has used the lazy mask as a tensor, say.
            noticed.add("mixes")
        # A short row does not show all: a scale may grow from the 8,192nd token on, or an indexer start at the 2,048th.
        has_idle_child = any(f"ran {id(child)}" not in noticed for child in module.children() if [*child.parameters()])
        may_mix_later = "attends" in noticed and ("counts" in noticed or has_idle_child)
        if (
            "mixes" in noticed
            or may_mix_later
            or FORMULAS.keys() & learn((args, kwargs), LENGTH).values()
            or self._is_new(output)
        ):
            self.mixers[kind] = Mixer(kind[1] or kind[2])
            raise _Found
        return output

    def _run_mixer(self, path: str, mixer: Mixer, forward: Forward, args: Any, kwargs: Any) -> Any:
        def learning(*args: Any, **kwargs: Any) -> Any:
            mixer.outputs |= learn(output := forward(*args, **kwargs), LENGTH, is_output=True)
            return output

        mixer.inputs |= learn((args, kwargs), LENGTH)
        has_mask = any(isinstance(leaf, LazyMask) for leaf in tree_leaves((args, kwargs)))
        mixer.takes_mask |= has_mask or bool(FORMULAS.keys() & mixer.inputs.values())
        try:
            with self._switch.to(None):
                self._is_new(output := mixer.run(Documents([[LENGTH]], LENGTH, Group()), learning, args, kwargs))
        except Exception as error:
            raise Unfit(f"{path} mixes tokens, and does not run on a document alone ({error!r})") from error
        return output


def _tail(whole: Tensor) -> Tensor:
    return (whole.narrow(whole.shape.index(LENGTH), LENGTH - TAIL, TAIL) if LENGTH in whole.shape else whole).clone()


def _is_close(ours: Tensor, theirs: Tensor) -> bool:
    if ours.shape != theirs.shape or not ours.is_floating_point():
        return ours.shape == theirs.shape and torch.equal(ours, theirs)
    return bool((ours - theirs).norm() <= 1e-5 * theirs.norm())


class _NoticeCounting(TorchFunctionMode):
    """A module that counts its tokens off takes the first that it sees for the row's first."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func is torch.arange and len(result) == LENGTH:
            _noticed.get().add("counts")
        return result


def _unmixed(_: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **settings: Any) -> Any:
    is_plain = attention_mask is None or (isinstance(attention_mask, LazyMask) and attention_mask.is_plain)
    tensors = {name for name, each in settings.items() if isinstance(each, Tensor)}
    is_understood = is_plain and tensors <= UNDERSTOOD and settings.get("is_causal") is not False
    _noticed.get().add("attends" if is_understood else "mixes")
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    return ((query.mean(-1, True) + key.mean(-1, True)).sigmoid() * value).transpose(1, 2).contiguous(), None


AttentionInterface.register(UNMIXED, _unmixed)
AttentionMaskInterface.register(UNMIXED, LazyMask)
