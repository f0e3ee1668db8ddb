"""What this rank holds of a laid-out model, for the packages that build on the engine, such as `verification`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from sennit.batching.batch import Batch
from sennit.core.storage import Place
from sennit.core.weights import Weight
from sennit.engine.accumulation import Gradients
from sennit.engine.generation import continue_rows, require_generation
from sennit.engine.given import GivenPasses
from sennit.engine.refusals import check_parameters
from sennit.engine.report import Report
from sennit.engine.step import Step
from sennit.engine.update import LossScale
from sennit.files.checkpoint.saver import Saver
from sennit.model.decoding.requests import Continuation, Request, Sampling


class RankState:
    """It is no part of the public interface."""

    def __init__(self, step: Step, saver: Saver) -> None:
        self._step = step
        self._storage = step.parallel.storage
        self._saver = saver
        self.world = step.world
        self.weights = step.blueprint.weights
        self.passes = GivenPasses(step)
        self.blueprint = step.blueprint
        self.options = step.options
        self.replay = step.replay

    @property
    def has_gradients(self) -> bool:
        return self._step.accumulation.gradients is Gradients.PENDING

    def gradient(self, weight: Weight) -> Tensor:
        """A collective. A copy of this rank's part: summed over the ranks, unscaled and unclipped."""
        self._storage.finish_sums()
        return self._storage.stores[weight].gradient().detach() / self._step.updater.scale.value

    def gradients(self) -> Iterator[tuple[Weight, Tensor]]:
        """That of each trainable weight of which this rank holds a part."""
        self._storage.finish_sums()
        for store in self._storage.trainable:
            yield store.weight, self.gradient(store.weight)

    def objective(self, report: Report) -> float:
        """The task loss and the weighted balance terms together."""
        return report.loss + sum(term.weight * getattr(report, term.name) for term in self._step.balancing.terms)

    @property
    def has_balance_term(self) -> bool:
        return self._step.balancing.has_balance_term

    def saliency(self, batch: Batch) -> tuple[Report, Tensor]:
        """`Engine.evaluate`, and for each layer's experts in turn their sum of routing weight times output norm."""
        step = self._step
        rank_batch = step.count_and_cut(batch, local=False)
        with step.recorder.measuring_saliency(step.device) as sums:
            report = step.run_without_gradients(rank_batch, step.loss)
        # The ranks of a TP group have the same tokens.
        is_first = step.parallel.groups.along("tp").index == 0
        return report, self.world.control.all_reduce(sums.cpu() * is_first)

    def continue_rows(self, requests: Sequence[Request], sampling: Sampling, slots: int) -> dict[int, Continuation]:
        """As `Engine.generate` does it, but each result comes back on one rank only."""
        return continue_rows(self._step, requests, sampling, slots)

    def require_generation(self) -> None:
        require_generation(self._step.model, self._step.options.pp)

    @property
    def last_save_seconds(self) -> float:
        return self._saver.last_save_seconds

    @property
    def has_save_failed(self) -> bool:
        return self._saver.has_failed

    def guard_saves(self, require_lock: Callable[[], None]) -> None:
        """Rank 0 calls it before a save commits or removes anything."""
        self._saver.require_lock = require_lock

    def restore(self, checkpoint: Place, state: dict[str, Any], with_optimizer: bool) -> None:
        """`Engine.load` for a new engine, of what `newest_state` has given. So the files are not checked twice."""
        self._saver.restore(checkpoint, state, with_optimizer)

    def discard_gradients(self) -> None:
        self._step.accumulation.discard()

    @property
    def paused(self) -> set[Weight]:
        """Trainable weights that get no update for now. It must be the same on all ranks."""
        return self._step.updater.paused

    @property
    def is_in_pass(self) -> bool:
        return self._step.parallel.root.is_running

    def check_parameters(self) -> None:
        """A collective. What `step` checks, but raised on every rank."""
        with self.world.together():
            check_parameters(self.weights)

    def clip_at(self, norm: float | None) -> None:
        self._step.updater.clip = norm

    def use_loss_scale(self, scale: LossScale) -> None:
        self._step.updater.scale = scale

    def keep_gathered(self) -> None:
        """From now on the model shows whole, plain parameters between passes too. For ZeRO stages below 3."""
        self._storage.keep_gathered()

    def gather(self) -> None:
        self._storage.gather()

    def save(self, folder: Path, extra: Mapping[str, Any], keep: int | None) -> Place:
        """Like `Engine.save`, but any pending gradients are left out without an error, as DeepSpeed does it."""
        return self._saver.save(folder, extra, keep, background=False)
