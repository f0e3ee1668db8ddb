"""Whether a model can run document by document, and with its rows shared out. A trial on its small twin decides."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sennit.core.collectives import Peers
from sennit.core.groups import Groups
from sennit.core.thread_peers import run_on_threads
from sennit.core.weights import Weight
from sennit.core.world import Group
from sennit.errors import ModelError
from sennit.model.dense_experts import route_dense_experts
from sennit.model.rotary import forget_earlier_passes, length_dependent_rotaries
from sennit.model.separation import ON_THE_CPU, small_twin
from sennit.model.traits import is_stock_language_model, training_keywords
from sennit.parallel.context.documents import Documents
from sennit.parallel.context.mixers import Kind, Mixer, find_parts
from sennit.parallel.context.runner import Runner
from sennit.parallel.context.search import Unfit, find_mixers, sample_ids

ROWS = ((9, 1, 15), (16, 9))
"""The trial's documents. Two ranks do not divide the length, and their border lies inside a document."""
LONG = 1024
_known: dict[str, tuple[dict[Kind, Mixer | None], "Findings"]] = {}
"""By config: each kind of part that its twin has, and the twin's findings."""


@dataclass(frozen=True)
class Findings:
    mixers: Mapping[str, Mixer] = field(default_factory=dict)
    """By path."""
    cannot_pack: str | None = None
    cannot_share: str | None = None
    """Each is the reason, if there is one."""


class ContextPlan:
    def __init__(self, skeleton: Any, cp: int) -> None:
        self.skeleton, self.applies = skeleton, is_stock_language_model(skeleton)
        if cp > 1 and (reason := self.findings.cannot_share):
            raise ModelError(f"cp={cp} cannot share out the rows of {type(skeleton).__name__}: {reason}. Use cp=1.")

    @cached_property
    def findings(self) -> Findings:
        """With `cp=1` nothing is tried until a batch has packed or long rows."""
        if not self.applies:
            reason = "only transformers' own causal language models can be tried"
            return Findings({}, reason, reason)
        config = self.skeleton.config
        if (key := repr((type(self.skeleton), config._attn_implementation, config.to_dict()))) not in _known:
            _known[key] = _try(self.skeleton)
        (kinds, findings), parts = _known[key], list(find_parts(self.skeleton))
        for path, kind, _ in parts if not findings.cannot_pack else ():
            if kind not in kinds:
                reason = f"{path} is a {kind[2]}, which its config does not give, so it has not been tried"
                return Findings({}, reason, reason)
        return replace(findings, mixers={path: mixer for path, kind, _ in parts if (mixer := kinds.get(kind))})

    def takes_over(self, length: int) -> bool:
        """Whether rows of this length run by document even if they are not packed. The model's masks would be large."""
        has_masks = self.applies and self.skeleton.config._attn_implementation in ON_THE_CPU
        return has_masks and length >= LONG and not self.findings.cannot_pack

    def shard(self, weights: Sequence[Weight], groups: Groups) -> None:
        """It cuts no weight. Ranks with other tokens of the same rows are more replicas for ZeRO."""
        for weight in weights:
            weight.replicas = groups.along("dp_cp")


@torch.no_grad()
def _try(skeleton: Any) -> tuple[dict[Kind, Mixer | None], Findings]:
    positions = torch.stack([torch.cat(list(map(torch.arange, row))) for row in ROWS])
    try:
        route_dense_experts(twin := small_twin(skeleton))
        found, parts = find_mixers(copy.deepcopy(twin)), list(find_parts(twin))
        kinds = {kind: found.get(kind) for _, kind, _ in parts}
        mixers = {path: found[kind] for path, kind, _ in parts if kind in found}
        ids, alone = sample_ids(twin, *positions.shape), _afresh(twin)
        documents = [each[None] for row, lengths in zip(ids, ROWS, strict=True) for each in row.split(lengths)]
        outputs = [alone(input_ids=each, labels=each, **training_keywords(twin)) for each in documents]
        expected = torch.cat([output.logits for output in outputs], dim=1).unflatten(1, ids.shape)[0]
        run = partial(_logits, twin, mixers, {"input_ids": ids, "position_ids": positions})
        _require_same(run(Group()), expected, mixers, "packed")
    except Exception as error:  # A model's own code can fail in any way.
        return {}, Findings({}, _reason(error), _reason(error))
    try:
        _require_same(run_on_threads(run, 2)[0], expected, mixers, "shared out")
        if not outputs[0].loss.allclose(F.cross_entropy(outputs[0].logits[0, :-1], documents[0][0, 1:]), rtol=1e-6):
            raise Unfit("its loss is not the plain cross-entropy of its logits")
    except Exception as error:
        return kinds, Findings({}, None, _reason(error))
    return kinds, Findings()


def _reason(error: Exception) -> str:
    return str(error) if isinstance(error, Unfit) else f"its trial fails ({error!r})"


def _afresh(twin: Any) -> Any:
    model = copy.deepcopy(twin)
    for rotary in length_dependent_rotaries(model):
        forget_earlier_passes(rotary)
    return model


@torch.no_grad()
def _logits(twin: Any, mixers: Mapping[str, Mixer], batch: Mapping[str, Tensor], peers: Peers) -> Tensor:
    model, documents = _afresh(twin), Documents.of(batch, peers)
    inputs = {key: value for key, value in documents.share(batch).items() if key != "real_tokens"}
    with Runner(model, mixers).running(documents):
        return documents.gather(model(**inputs, **training_keywords(model)).logits)


def _require_same(ours: Tensor, expected: Tensor, mixers: Mapping[str, Mixer], how: str) -> None:
    if not (ours - expected).norm() <= 2e-5 * expected.norm():
        names = " or ".join(dict.fromkeys([*(mixer.name for mixer in mixers.values()), "attention"]))
        raise Unfit(f"its {names} gives a document another result when it is {how}")
