"""Finds a model's mixers, by trial on its small twin.

The twin runs on a row, and then on that row's tail alone, with an attention that mixes nothing. A module that gives the
tail another result the second time mixes tokens itself.
"""

from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface

from sennit.core.torch_private import tree_leaves, tree_map_only
from sennit.model.documents.attention import AttentionSwitch, LazyMask
from sennit.model.documents.documents import Documents
from sennit.model.documents.mixers import FORMULAS, Kind, Mixer, find_parts, learn
from sennit.model.patches import Forward, Patch, around_forward
from sennit.model.structure import find_blocks
from sennit.model.traits import training_keywords
from sennit.probe.rope import length_dependent_ropes
from sennit.probe.rule import Unfit, attempt
from sennit.probe.twin import sample_ids

LENGTH = 23
TAIL = 13
"""No other dimension of a small model has these sizes."""
UNMIXED = "sennit_unmixed"
UNDERSTOOD = {"s_aux", "position_ids", "cache_position"}
"""The tensors that attention by document may be given beside its queries, keys and values."""
_noticed: ContextVar[set[str]] = ContextVar("noticed")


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


class _Search:
    def __init__(self, twin: Any) -> None:
        self._twin = twin
        self._switch = AttentionSwitch(twin)
        self.mixers: dict[Kind, Mixer] = {}
        self._outputs: list[Any] = []
        self._expected: Iterator[Any] | None = None
        ropes = set(length_dependent_ropes(twin))
        for path, kind, module in find_parts(twin):
            if not ropes.isdisjoint(module.modules()):
                self.mixers[kind] = Mixer(kind.attribute or kind.name)
            around_forward(module, Patch.CALLER, self._run_part, path, kind, module)
            for child in module.children():
                child.register_forward_pre_hook(lambda child, _: _noticed.get().add(f"ran {id(child)}"))
        paths = {module: path for path, module in twin.named_modules()}
        for block in find_blocks(twin):
            block.register_forward_hook(lambda block, _, output: self._note(paths[block], output))

    def compare(self) -> None:
        ids = sample_ids(self._twin, 1, LENGTH)
        self._outputs = []
        self._expected = None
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
            if self._expected is not None:
                return next(self._expected)
            return self._run_mixer(path, mixer, forward, args, kwargs)
        with _NoticeCounting():
            ran = attempt(forward, *args, **kwargs)
        if not ran:
            # It has used the lazy mask as a tensor, say. To run as a mixer is the slower and safe way.
            noticed.add("mixes")
        # A short row does not show all: a scale may grow from the 8,192nd token on, or an indexer start at the 2,048th.
        has_idle_child = any(f"ran {id(child)}" not in noticed for child in module.children() if [*child.parameters()])
        may_mix_later = "attends" in noticed and ("counts" in noticed or has_idle_child)
        if (
            "mixes" in noticed
            or may_mix_later
            or FORMULAS.keys() & learn((args, kwargs), LENGTH).values()
            or self._is_new(ran.evidence)
        ):
            self.mixers[kind] = Mixer(kind.attribute or kind.name)
            raise _Found
        return ran.evidence

    def _run_mixer(self, path: str, mixer: Mixer, forward: Forward, args: Any, kwargs: Any) -> Any:
        def learning(*args: Any, **kwargs: Any) -> Any:
            mixer.outputs |= learn(output := forward(*args, **kwargs), LENGTH, is_output=True)
            return output

        mixer.inputs |= learn((args, kwargs), LENGTH)
        has_mask = any(isinstance(leaf, LazyMask) for leaf in tree_leaves((args, kwargs)))
        mixer.takes_mask |= has_mask or bool(FORMULAS.keys() & mixer.inputs.values())
        with self._switch.to(None):
            ran = attempt(mixer.run, Documents([[LENGTH]], LENGTH), learning, args, kwargs)
        if not ran:
            raise Unfit(f"{path} mixes tokens, and does not run on a document alone ({ran.error!r})")
        self._is_new(ran.evidence)
        return ran.evidence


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
