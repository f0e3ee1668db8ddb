"""Runs a layout beside one process, step by step, and measures the gaps."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from sennit.engine import parallelize
from sennit.engine.batch import Batch
from sennit.errors import ModelError, SennitError
from sennit.moe.sharded import find_experts
from sennit.options import Options
from sennit.verification.alone import Alone, Objective, ReversedSums, sgd
from sennit.verification.samples import Step, routing_of, steps_of, without_randomness
from sennit.verification.verdict import Gap, Row, Verdict, summarise, worst
from sennit.weights import Weight
from sennit.world import World, seeded

QUANTITIES = {"loss": "loss", "aux_loss": "balance term", "z_loss": "z-loss", "grad_norm": "norm"}


@dataclass(frozen=True)
class Trial:
    subject: str
    make_model: Callable[[], nn.Module]
    make_unmodified: Callable[[], nn.Module]
    batches: Sequence[Batch]
    options: Options
    hooks: Mapping[str, Any]
    """The keywords of `parallelize` that are not options."""
    training: bool = True

    def alone(self, device: torch.device) -> Alone:
        return Alone(self.prepare(self.make_unmodified()), self.options, self.hooks, device)

    def prepare(self, model: nn.Module) -> nn.Module:
        return without_randomness(model) if self.training else model.eval()


def run_trial(trial: Trial) -> Verdict:
    """Every rank calls this. Rank 0 also trains the unmodified model, and its verdict is the whole one."""
    world, notes = World.join(), []
    with world.together():
        alone = trial.alone(world.device) if world.rank == 0 else None
        is_random = alone is not None and _is_random(alone, trial, world.device)
    if world.gather_objects(is_random)[0]:
        trial = replace(trial, training=False)
        notes.append("The model draws random numbers in training, so it is checked in evaluation mode.")
        if alone is not None:
            alone.model.eval()
    model = trial.prepare(trial.make_model())
    engine = parallelize(model, sgd(model), **trial.hooks, **vars(trial.options))
    parts, rows, steps = engine._parts, [], steps_of(trial.batches, bool(find_experts(model)))
    for step in steps:
        with routing_of(step, model):
            engine.forward_backward(step.batch)
        objective = Objective(engine._cutter.micro_batch, parts.passes.task.shifts)
        numbers = _backward(alone, step, objective) if alone else {}
        parts.storage.finish_sums()
        gradients = {store.weight: store.gradient() for store in parts.storage.trainable}
        gaps = _gaps([w for w in parts.weights if w.trainable], gradients, alone.gradients() if alone else None, world)
        report = engine.update()
        rows += [*_number_rows(step, vars(report), numbers), worst("gradients", step.name, gaps)]
        if alone:
            alone.update()
    floats = [weight for weight in parts.weights if weight.dtype.is_floating_point]
    gaps = _gaps(floats, {w: w.master for w in floats if w.held}, alone.weights() if alone else None, world)
    verdict = Verdict(trial.subject, summarise([*rows, worst("weights", "last step", gaps)]), notes=tuple(notes))
    if verdict or alone is None:
        return verdict
    del alone, engine, parts, model, gradients
    return replace(verdict, own_error=max(row.error for row in _against_itself(trial, steps, objective, world.device)))


def _backward(alone: Alone, step: Step, objective: Objective) -> dict[str, float]:
    with routing_of(step, alone.model):
        return alone.backward(step.batch, objective)


def _is_random(alone: Alone, trial: Trial, device: torch.device) -> bool:
    losses = []
    for seed in (1, 2):
        with seeded(seed, device), torch.no_grad():
            try:
                losses.append(alone.loss(trial.batches[0]))
            except SennitError:
                raise
            except Exception as error:  # The model's own code can raise anything.
                raise ModelError(
                    f"The unmodified model fails in one process ({error!r}), so there is nothing to compare with. "
                    "Check the batch or, for a shrunk model, use --full."
                ) from error
    return abs(losses[0] - losses[1]) > 1e-6 * abs(losses[0])


def _number_rows(step: Step, got: Mapping[str, Any], expected: Mapping[str, float]) -> Iterator[Row]:
    for name, value in expected.items():
        yield worst(QUANTITIES[name], step.name, {"": Gap(abs(got[name] - value), abs(value))})


def _gaps(
    weights: list[Weight], parts: Mapping[Weight, torch.Tensor], wholes: Mapping[str, torch.Tensor] | None, world: World
) -> dict[str, Gap]:
    """Each rank compares all that it stores, so that a copy which has drifted from its owner shows too."""
    squares, sizes = torch.zeros(2, len(weights), dtype=torch.float64), []
    for place, weight in enumerate(weights):
        whole = (
            torch.empty(weight.shape) if wholes is None else wholes[weight.name].to("cpu", torch.float32).contiguous()
        )
        sizes.append(float(world.control.broadcast_(whole).double().norm()))
        if weight in parts:
            expected = torch.empty(weight.region.shape)
            weight.region.take(whole, expected)
            squares[int(weight.owned), place] = (parts[weight].detach().cpu() - expected).double().square().sum()
    copies, owned = world.control.stack(squares).unbind(1)
    differences = torch.maximum(owned.sum(dim=0), copies.amax(dim=0)).sqrt().tolist()
    return {weight.name: Gap(*gap) for weight, *gap in zip(weights, differences, sizes, strict=True)}


def _against_itself(trial: Trial, steps: list[Step], objective: Objective, device: torch.device) -> Iterator[Row]:
    def gaps(got: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> dict[str, Gap]:
        return {name: Gap(float((got[name] - each).norm()), float(each.norm())) for name, each in expected.items()}

    plain, reordered = trial.alone(device), trial.alone(device)
    for step in steps:
        numbers = _backward(plain, step, objective)
        with ReversedSums():
            others = _backward(reordered, step, objective)
        yield from _number_rows(step, others, numbers)
        yield worst("gradients", step.name, gaps(reordered.gradients(), plain.gradients()))
        plain.update()
        reordered.update()
    yield worst("weights", "last step", gaps(reordered.weights(), plain.weights()))
