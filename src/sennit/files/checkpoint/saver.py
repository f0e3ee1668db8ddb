"""What a checkpoint holds, by the names and shapes of the unmodified model, so that it loads in any layout."""

import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch

from sennit.core.randomness import Randomness
from sennit.core.storage import Place
from sennit.core.weights import Weight
from sennit.core.world import World
from sennit.errors import ModelError
from sennit.files.checkpoint import folder as folders
from sennit.files.checkpoint.base import Base, BaseReader, describe_format, stored_form
from sennit.files.checkpoint.groups import match_by_members, match_by_settings
from sennit.files.checkpoint.state import encode, newest_state, write_checkpoint
from sennit.files.checkpoint.tensors import Part, PartReader
from sennit.files.export import WEIGHT, describe_model
from sennit.kernels.selection.choice import Selection
from sennit.optim.binding import is_moment, state_device
from sennit.parallel.apply import Parallel
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.expert.rebalance import Rebalancer

if TYPE_CHECKING:
    from sennit.engine.update import Updater

MOMENT = "optimizer/{}/{}"
NOT_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")


class Saver:
    def __init__(
        self,
        blueprint: Blueprint,
        parallel: Parallel,
        updater: "Updater",
        rebalancer: Rebalancer,
        randomness: Randomness,
        base: Base,
        selection: Selection,
    ) -> None:
        self._selection = selection
        self._base = base
        self._blueprint = blueprint
        self._weights = blueprint.weights
        self._world = parallel.world
        self._storage = parallel.storage
        self._updater = updater
        self._optimizer = updater.optimizer
        self._rebalancer = rebalancer
        self._randomness = randomness
        self._pending: Future[None] | None = None
        self._writer_world: World | None = None
        self.last_save_seconds = 0.0
        self.require_lock: Callable[[], None] = lambda: None
        """Raises if the folder has passed to another writer."""

    def save(self, folder: Place, extra: Mapping[str, Any], keep: int | None, background: bool) -> Place:
        self.wait()
        references = self._base.references()
        world = self._world
        (tensors, values) = self._tensors(references)
        format = 2 if references or any(weight.quant_format for weight in self._weights) else 1
        values = world.gather_dicts(values)
        members = self._members()
        with world.together():
            state = encode(self._state(values, members, references, extra))
            path = folders.start(folder, self._updater.steps) if world.rank == 0 else folder
        path = world.gather_objects(path)[0]
        if not background:
            self._write(path, tensors, state, format, keep, world)
            return path
        if self._writer_world is None:
            # The writing thread's messages must not mix with those of the steps that go on meanwhile.
            self._writer_world = world.for_another_thread()
        copies = {
            key: part._replace(stored=part.stored[()].detach().to("cpu", copy=True)) for key, part in tensors.items()
        }
        thread = ThreadPoolExecutor(1)
        self._pending = thread.submit(self._write, path, copies, state, format, keep, self._writer_world)
        thread.shutdown(wait=False)
        return path

    def _write(
        self, path: Place, parts: Mapping[str, Part], state: bytes, format: int, keep: int | None, world: World
    ) -> None:
        started = time.monotonic()
        write_checkpoint(path, parts, state, format, keep, world, self.require_lock)
        self.last_save_seconds = time.monotonic() - started

    @property
    def has_failed(self) -> bool:
        """Whether a background save has ended in an error, which `wait` would raise."""
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def wait(self) -> None:
        pending = self._pending
        self._pending = None
        if pending is not None:
            pending.result()

    def load(self, folder: Place, with_optimizer: bool) -> dict[str, Any]:
        self.wait()
        path, state = newest_state(folder, self._world)
        return self.restore(path, state, with_optimizer)

    def restore(self, path: Place, state: dict[str, Any], with_optimizer: bool) -> dict[str, Any]:
        """From a checkpoint that `newest_state` has checked."""
        members = self._members()
        with self._world.together():
            self._check_fits(path, state, with_optimizer)
            settings = self._saved_settings(state["optimizer"], members) if with_optimizer else []
            reader = PartReader(path)
        records = {record["names"][0]: record for record in state["model"]["weights"]}
        references = {each: records[each.name]["base"] for each in self._weights if "base" in records[each.name]}
        to_read = self._base.check(references, path)
        base_reader = BaseReader(path)
        with self._world.together():
            for weight in (weight for weight in to_read if weight.held):
                base_reader.whole(weight, references[weight])  # An error must come before anything has changed.
        if with_optimizer:
            # The order of sums follows the experts' placement, so an exact resume needs the saved one. Without
            # `with_optimizer` the placement stays, because the optimizer state that is kept is laid out by it.
            self._rebalancer.restore(state.get("placement"), references)
        self._storage.release_gathered()
        with self._world.together():
            for weight in (weight for weight in to_read if weight.held):
                mine = _part(weight)
                whole = _part(base_reader.whole(weight, references[weight]))
                mine.region.take(whole.stored, mine.stored)
            held = [weight for weight in self._weights if weight.held]
            tensors = {WEIGHT.format(weight.name): _part(weight) for weight in held if weight not in references}
            if with_optimizer:
                tensors |= self._make_room(reader, state["optimizer"]["values"], held)
            reader.fill(tensors)
        if with_optimizer:
            for group, saved in zip(self._optimizer.param_groups, settings, strict=True):
                group.update(saved)
            self._updater.steps = state["steps"]
            self._selection.restore(state.get("kernels"))
            self._randomness.seed, self._randomness.rounds = state["random"]
            if state["loss_scale"] and (scale := self._updater.scale).growth_interval:
                scale.value, scale.good_steps = state["loss_scale"]
        self._storage.clear_gradients()
        self._storage.refresh()
        return state["extra"]

    def _tensors(self, references: Collection[Weight]) -> tuple[dict[str, Part], dict[str, dict[str, Any]]]:
        """This rank's parts, and what the optimizer keeps for its weights that is not a tensor."""
        tensors: dict[str, Part] = {}
        values: dict[str, dict[str, Any]] = {}
        for weight in (weight for weight in self._weights if weight.owned and weight not in references):
            tensors[WEIGHT.format(weight.name)] = _part(weight)
            # A rank with an empty shard never steps it, so its counters are behind those of the others.
            state = self._optimizer.state.get(weight.master, {}) if weight.master.numel() else {}
            for key, value in state.items():
                if is_moment(self._optimizer, key, value, weight.master.shape):
                    tensors[MOMENT.format(weight.name, key)] = _like_master(weight, value)
                elif isinstance(value, torch.Tensor):
                    tensors[MOMENT.format(weight.name, key)] = Part.whole(value)
                else:
                    values[weight.name] = values.get(weight.name, {}) | {key: value}
        return tensors, values

    def _members(self) -> list[list[str]]:
        """A collective. The names of each parameter group's weights, on whichever rank they are."""
        names = {weight.master: weight.name for weight in self._weights if weight.owned}
        mine = [[names[each] for each in group["params"] if each in names] for group in self._optimizer.param_groups]
        return [sorted(set().union(*by_rank)) for by_rank in zip(*self._world.gather_objects(mine), strict=True)]

    def _saved_settings(self, saved: Mapping[str, Any], members: list[list[str]]) -> list[dict[str, Any]]:
        """For each of this optimizer's groups, in its order."""
        if "members" in saved:
            matches = match_by_members(members, saved["members"])
        else:
            matches = match_by_settings(self._optimizer.param_groups, saved["groups"], self._world.rank == 0)
        return [{} if index is None else saved["groups"][index] for index in matches]

    def _state(
        self,
        values: Mapping[str, Any],
        members: list[list[str]],
        references: Mapping[Weight, Any],
        extra: Mapping[str, Any],
    ) -> dict[str, Any]:
        updater = self._updater
        randomness = self._randomness
        groups = [{k: v for k, v in group.items() if k not in NOT_SETTINGS} for group in self._optimizer.param_groups]
        scale = updater.scale
        kind = type(self._optimizer).__name__
        return {
            "model": describe_model(self._blueprint.skeleton, self._weights, self._blueprint.adapter, references),
            "optimizer": {"kind": kind, "groups": groups, "members": members, "values": values},
            "steps": updater.steps,
            "loss_scale": (scale.value, scale.good_steps) if scale.growth_interval else None,
            "random": (randomness.seed, randomness.rounds),
            "placement": self._rebalancer.state(),
            "kernels": self._selection.record(),
            "extra": dict(extra),
        }

    def _check_fits(self, path: Place, state: Mapping[str, Any], with_optimizer: bool) -> None:
        saved = {record["names"][0]: record["shape"] for record in state["model"]["weights"]}
        ours = {weight.name: list(weight.shape) for weight in self._weights}
        for name in (name for name in saved | ours if saved.get(name) != ours.get(name)):
            raise ModelError(
                f"{path} is of another model: {name} is {saved.get(name, 'missing')} there, and "
                f"{ours.get(name, 'missing')} here. Build the model as it was when it was saved."
            )
        quant_formats = {record["names"][0]: record.get("packing") for record in state["model"]["weights"]}
        for weight in (
            each for each in self._weights if quant_formats[each.name] != describe_format(each.quant_format)
        ):
            there, here = (
                it["format"] if it else "floats"
                for it in (quant_formats[weight.name], describe_format(weight.quant_format))
            )
            raise ModelError(
                f"{path} has {weight.name} in {there}, and here it is in {here}. Give the same quantize, and freeze "
                "the same experts, as when it was saved."
            )
        theirs = state["optimizer"]["kind"], len(state["optimizer"]["groups"])
        mine = type(self._optimizer).__name__, len(self._optimizer.param_groups)
        if with_optimizer and theirs != mine:
            raise ModelError(
                f"{path} has the state of {theirs[0]} with {theirs[1]} parameter groups, and this is {mine[0]} with "
                f"{mine[1]}. Use the same, or load the weights alone with optimizer=False."
            )

    def _make_room(self, reader: PartReader, values: Mapping[str, Any], held: list[Weight]) -> dict[str, Part]:
        """Gives the optimizer empty state in this layout's shapes, and returns it to be filled."""
        groups = {parameter: group for group in self._optimizer.param_groups for parameter in group["params"]}
        optimized = {weight.name: weight for weight in held if weight.master in groups and weight.master.numel()}
        states = self._optimizer.state
        tensors = {}
        states.clear()
        for name in optimized.keys() & values.keys():
            states[optimized[name].master].update(values[name])
        for stored_key, like in reader.stored.items():
            kind, _, rest = stored_key.partition("/")
            name, _, key = rest.rpartition("/")
            if kind != "optimizer" or (weight := optimized.get(name)) is None:
                continue
            is_cut = is_moment(self._optimizer, key, like, weight.shape)
            shape = (weight.master if is_cut else like).shape
            device = state_device(groups[weight.master], weight, key)
            value = states[weight.master][key] = torch.empty(shape, dtype=like.dtype, device=device)
            tensors[stored_key] = _like_master(weight, value) if is_cut else Part.whole(value)
        return tensors


def _like_master(weight: Weight, tensor: torch.Tensor) -> Part:
    return Part(weight.shape, weight.region, tensor)


def _part(weight: Weight) -> Part:
    stored, shape, region = stored_form(weight)
    return Part(shape, region, stored if weight.quant_format else weight.values)
