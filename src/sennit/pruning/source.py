"""A model that may be pruned: all checks that need no weights, and the smaller models that can be made of it.

A smaller model is a config and a list of tensors, both in the form of the source's files. `open` gives it to the engine
as if those files existed, so that each rank reads only its own part, straight from the source.
"""

import copy
import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from sennit.core.weights import skeleton_of
from sennit.errors import ModelError, OptionError
from sennit.files.entries import Entry
from sennit.files.opening import open_model
from sennit.files.quantization.reading import dequantized
from sennit.files.reading import WeightFiles
from sennit.files.source import Source
from sennit.model.building.origin import find_origins
from sennit.model.structure import find_experts
from sennit.probe.cuts import experts_in_each_layer, find_cuts, find_groups, with_experts
from sennit.probe.experts import route_dense_experts
from sennit.probe.pruning import experts_can_be_cut, routers_run
from sennit.probe.rule import Unfit, Verdict, attempt
from sennit.pruning.choice import RouterShape
from sennit.pruning.mtp import find_mtp_with_experts, turn_off_mtp
from sennit.pruning.settings import PruneSettings
from sennit.pruning.tensors import Kept, StoredTensors
from sennit.train.model import base_of, require_trainable


class Smaller(NamedTuple):
    config: dict[str, Any]
    entries: list[Entry]


class PrunableModel:
    def __init__(self, settings: PruneSettings) -> None:
        self._name = settings.model
        self._keywords: dict[str, Any] = {
            "attn_implementation": settings.attn_implementation,
            "trust_remote_code": settings.trust_remote_code,
        }
        self.model = open_model(settings.model, revision=settings.revision, **self._keywords)
        """With no weights read. It is never laid out."""
        if base_of(self.model) is not self.model:
            raise ModelError(f"{self._name} is an adapter. Merge it with `sennit export --merge`, and prune that.")
        require_trainable(self.model, self._name, settings.seq_len)
        self.source: Source = find_origins(self.model)[self.model][0].opened_from
        self._config = copy.deepcopy(self.model.config)
        self._require(attempt(self._examine))

    def _examine(self) -> None:
        skeleton = _routed_skeleton(self.model)
        experts = experts_in_each_layer(skeleton)
        self.layers = list(find_experts(skeleton))
        """The paths of the MoE layers' experts."""
        self.router = RouterShape(experts, _granted(routers_run(skeleton)), *find_groups(self._config))
        if not self.router.sizes:
            raise Unfit(f"its routers need all of their {experts} experts to choose {self.router.k} for a token")
        _granted(experts_can_be_cut(self.model))
        if re.search(r"experts\W+\d", json.dumps(_quantization_of(self.source.config))):
            raise Unfit("its quantization_config names single experts, whose numbers would change")

        keep = self.router.sizes[-1]
        smaller = self._open_empty(with_experts(self.source.config, self._config, experts, keep))
        cuts = find_cuts(skeleton, _routed_skeleton(smaller), keep)
        self._tensors = StoredTensors(self.source, skeleton, cuts, experts)
        self.left_out = find_mtp_with_experts(self._tensors.unused, self._config.get_text_config().num_hidden_layers)
        """The starts of the keys of a layer for multi-token prediction that is left out."""
        self._values = copy.deepcopy(self.source.config)
        self.turned_off = turn_off_mtp(self._values, self._config) if self.left_out else []
        """The config's keys that counted that layer."""

    def check_size(self, keep: int, flag: str) -> None:
        """Opens the model with `keep` experts and runs its routers, so that nothing fails after the scoring."""
        router = self.router
        sizes = router.sizes
        if keep not in sizes:
            rule = f"{self._name} has {router.experts} experts in a layer, and a token goes to {router.k}"
            if router.groups > 1:
                rule += f" from {router.chosen_groups} of {router.groups} groups, which must stay equal in size"
            kind = f"a multiple of {router.groups}" if router.groups > 1 else "a number"
            raise OptionError(f"{flag} {keep} is not possible: {rule}. Use {kind} from {sizes[0]} to {sizes[-1]}.")
        any_experts = [router.best([0.0] * router.experts, keep)] * len(self.layers)
        model = self._require(attempt(self.open, any_experts))
        if not (verdict := routers_run(_routed_skeleton(model))):
            raise OptionError(f"{flag} {keep} is too few for the routers of {self._name}: {verdict.reason}. Use more.")

    def keeping(self, kept: Kept) -> Smaller:
        config = with_experts(self._values, self._config, self.router.experts, len(kept[0]))
        entries = [entry for entry in self._tensors.keeping(kept) if not entry.key.startswith(self.left_out)]
        return Smaller(config, entries)

    def open_whole(self) -> Any:
        return open_model(self._name, revision=self.source.hub.get("revision"), **self._keywords)

    def open(self, kept: Kept) -> Any:
        """What `open_model` would give for the folder that holds only these experts. Check their number first."""
        config, entries = self.keeping(kept)
        if quant_format := self.source.quant_format:
            entries = dequantized(entries, quant_format.name, quant_format.join)
        model = self._open_empty(config)
        origin, _ = find_origins(model)[model]
        origin.files = WeightFiles(entries, skeleton_of(model))
        origin.opened_from = replace(self.source, config=config, entries=entries)
        if missing := [name for name, _ in model.named_parameters() if not origin.in_files(name)]:
            raise Unfit(f"the smaller model would lack {missing[0]}")
        return model

    def _open_empty(self, values: dict[str, Any]) -> Any:
        # Through a file, so that the config is read just as the written one will be.
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(values))
            config = type(self._config).from_pretrained(folder)
        return open_model(config, **self._keywords)

    def _require(self, verdict: Verdict[Any]) -> Any:
        if not verdict:
            raise ModelError(
                f"{self._name} (model type {self._config.model_type}) cannot be pruned: {_reason(verdict)}. "
                "For a smaller model, distill this one into another with `sennit train --objective distill`."
            )
        return verdict.evidence


def _granted(verdict: Verdict[Any]) -> Any:
    """For a trial within a trial."""
    if not verdict:
        raise Unfit(_reason(verdict))
    return verdict.evidence


def _reason(verdict: Verdict[Any]) -> str:
    return str(verdict.error).rstrip(".") if isinstance(verdict.error, ModelError) else verdict.reason


def _routed_skeleton(model: Any) -> Any:
    skeleton = skeleton_of(model)
    route_dense_experts(skeleton)
    return skeleton


def _quantization_of(values: dict[str, Any]) -> Any:
    return [level.get("quantization_config") for level in (values, values.get("text_config") or {})]
