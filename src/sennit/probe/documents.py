"""Whether a model can run packed rows, and whether ranks can share out a row's tokens. Its twin is tried."""

import copy
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.core.collectives import Peers
from sennit.core.thread_peers import run_on_threads
from sennit.model.documents.documents import WHOLE_ROWS, Documents, RowSharing
from sennit.model.documents.mixers import Kind, Mixer, find_parts
from sennit.model.documents.runner import DocumentRunner
from sennit.model.rope import forget_earlier_passes
from sennit.model.traits import is_stock_language_model, training_keywords
from sennit.probe.experts import route_dense_experts
from sennit.probe.ghost import PORTABLE
from sennit.probe.mixers import find_mixers
from sennit.probe.rope import length_dependent_ropes
from sennit.probe.rule import Unfit, Verdict, attempt, trial
from sennit.probe.twin import sample_ids, small_twin

ROWS = ((9, 1, 15), (16, 9))
"""The lengths of the trial's documents. Two ranks do not divide a row, and their border lies inside a document."""
LONG = 1024
"""From this length on, the masks that a model builds for itself take too much memory."""


class DocumentTrials:
    """Nothing is tried until it is asked for, so a run with short rows of one document each pays nothing."""

    def __init__(self, skeleton: Any) -> None:
        self._skeleton = skeleton
        self.applies = is_stock_language_model(skeleton)

    @cached_property
    def packing(self) -> Verdict[dict[str, Mixer]]:
        """Whether `DocumentRunner` gives each document what it would get alone. Finds the mixers, by path."""
        return attempt(self._find_mixers)

    def sharing(self, share_among: Callable[[Peers], RowSharing]) -> Verdict[None]:
        """Whether it still does when two ranks each have half of a row's tokens. Threads stand in for the ranks."""
        if not self.packing:
            return Verdict(error=self.packing.error)
        return _twin_of(self._skeleton).evidence.sharing(share_among)

    def twin(self) -> "PackedTwin":
        """For a trial that builds on packing. Raises if that has failed."""
        if self.packing.error is not None:
            raise Unfit(self.packing.reason)
        return _twin_of(self._skeleton).evidence

    def takes_over(self, length: int) -> bool:
        """Whether rows of this length run by document even if they are not packed, to save the model's masks."""
        builds_masks = self.applies and self._skeleton.config._attn_implementation in PORTABLE
        return builds_masks and length >= LONG and bool(self.packing)

    def _find_mixers(self) -> dict[str, Mixer]:
        if not self.applies:
            raise Unfit("only transformers' own causal language models can be tried")
        tried = _twin_of(self._skeleton)
        if tried.error is not None:
            raise tried.error
        kinds = tried.evidence.kinds
        mixers = {}
        for path, kind, _ in find_parts(self._skeleton):
            if kind not in kinds:
                raise Unfit(f"{path} is a {kind.name}, which its config does not give, so it has not been tried")
            if mixer := kinds[kind]:
                mixers[path] = mixer
        return mixers


class PackedTwin:
    """Making one is the trial of packing."""

    @torch.no_grad()
    def __init__(self, skeleton: Any) -> None:
        self._twin = small_twin(skeleton)
        route_dense_experts(self._twin)
        found = find_mixers(copy.deepcopy(self._twin))
        parts = list(find_parts(self._twin))
        self.kinds: dict[Kind, Mixer | None] = {kind: found.get(kind) for _, kind, _ in parts}
        self.mixers = {path: found[kind] for path, kind, _ in parts if kind in found}

        positions = torch.stack([torch.cat(list(map(torch.arange, row))) for row in ROWS])
        ids = sample_ids(self._twin, *positions.shape)
        self._batch = {"input_ids": ids, "position_ids": positions}
        self._documents = [each[None] for row, lengths in zip(ids, ROWS, strict=True) for each in row.split(lengths)]
        model = self.fresh_copy()
        self._alone = [model(input_ids=each, labels=each, **training_keywords(model)) for each in self._documents]
        self._require_same(self._logits(WHOLE_ROWS), "packed")
        self.sharing = cache(trial(self._try_sharing))
        self.tried = cache(lambda run: run(self))
        """Runs a further trial on this twin, once."""

    def _try_sharing(self, share_among: Callable[[Peers], RowSharing]) -> None:
        logits, _ = run_on_threads(lambda peers: self._logits(share_among(peers)), 2)
        self._require_same(logits, "shared out")
        # No rank will have a whole row for the model's own loss, so the engine takes the cross-entropy itself.
        output = self._alone[0]
        if not output.loss.allclose(F.cross_entropy(output.logits[0, :-1], self._documents[0][0, 1:]), rtol=1e-6):
            raise Unfit("its loss is not the plain cross-entropy of its logits")

    def fresh_copy(self) -> Any:
        model = copy.deepcopy(self._twin)
        for rope in length_dependent_ropes(model):
            forget_earlier_passes(rope)
        return model

    @torch.no_grad()
    def _logits(self, sharing: RowSharing) -> Tensor:
        model = self.fresh_copy()
        documents = Documents.of(self._batch, sharing)
        inputs = documents.share(self._batch)
        del inputs["real_tokens"]
        with DocumentRunner(model, self.mixers).running(documents):
            return documents.gather(model(**inputs, **training_keywords(model)).logits)

    def _require_same(self, logits: Tensor, how: str) -> None:
        expected = torch.cat([output.logits for output in self._alone], dim=1).view_as(logits)
        if not (logits - expected).norm() <= 2e-5 * expected.norm():
            names = dict.fromkeys([*(mixer.name for mixer in self.mixers.values()), "attention"])
            raise Unfit(f"its {' or '.join(names)} gives a document another result when it is {how}")


_twins: dict[str, Verdict[PackedTwin]] = {}


def _twin_of(skeleton: Any) -> Verdict[PackedTwin]:
    """A run asks several times, and the answer follows from the class and the config."""
    config = skeleton.config
    key = repr((type(skeleton), config._attn_implementation, config.to_dict()))
    if key not in _twins:
        _twins[key] = attempt(PackedTwin, skeleton)
    return _twins[key]


@trial
@torch.enable_grad()
def separates_documents(model: Any) -> None:
    """Whether the unpatched model keeps documents apart by itself, where `position_ids` start again."""
    twin = small_twin(model)
    keywords = training_keywords(twin)
    first = 5
    second = 6
    ids = torch.arange(3, 3 + 2 * (first + second)).view(2, -1)
    positions = torch.cat([torch.arange(first), torch.arange(second)]).repeat(2, 1)
    alone = twin(input_ids=ids[:, first:], **keywords).logits
    embedded = []
    twin.get_input_embeddings().register_forward_hook(lambda _, inputs, output: embedded.append(output))
    packed = twin(input_ids=ids, position_ids=positions, **keywords).logits[:, first:]
    # With random weights a leak can be as small as rounding. Its gradient is still not zero.
    (gradient,) = torch.autograd.grad(packed.square().sum(), embedded[0])  # [rows, length, hidden]
    if gradient[:, :first].any() or not (packed - alone).norm() <= 1e-4 * alone.norm():
        raise Unfit("its documents leak into each other")
