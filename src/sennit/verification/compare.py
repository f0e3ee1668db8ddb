"""Runs a layout beside one process, step by step, and measures the gaps."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from sennit.batching.agreement import CheckedBatch
from sennit.batching.batch import Batch
from sennit.batching.inputs import ModelInputs
from sennit.core.randomness import seeded
from sennit.core.weights import DTYPES, Values, Weight
from sennit.core.world import World
from sennit.engine import Engine, parallelize
from sennit.errors import ModelError, SennitError
from sennit.files.gather import Gatherer, Piece, masters
from sennit.losses.choice import choose_loss
from sennit.model.structure import find_experts
from sennit.options import Options
from sennit.verification.alone import Alone, ReversedSums, sgd
from sennit.verification.samples import (
    Case,
    expert_stacks,
    pinned_choices,
    routing_of,
    steps_of,
    with_rounded_experts,
    without_randomness,
)
from sennit.verification.verdict import Gap, Row, Verdict, rounding_bounds, summarise, typical_error, worst

Tensors = Mapping[str, torch.Tensor]
Gaps = dict[str, dict[str, Gap]]
"""For each quantity, and each tensor of it."""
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

    def alone(self, device: torch.device, precision: str = "fp32") -> Alone:
        model = with_rounded_experts(self.prepare(self.make_unmodified()), self.options.quantize)
        return Alone(model, self.options, self.hooks, device, DTYPES[precision])

    def prepare(self, model: nn.Module) -> nn.Module:
        for stack, _ in expert_stacks(model) if self.options.quantize else ():
            stack.requires_grad_(False)
        return without_randomness(model) if self.training else model.eval()


def run_trial(trial: Trial) -> Verdict:
    """Every rank calls this. Rank 0 also trains the unmodified model, and its verdict is the whole one."""
    world = World.join()
    notes = []
    precision = trial.options.precision
    # cuDNN would otherwise round an fp32 convolution to 10 bits.
    torch.backends.cudnn.allow_tf32 = False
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
    steps = steps_of(trial.batches, bool(find_experts(model)), trial.options.rows_together)
    if precision == "fp32":
        verdict = Verdict(trial.subject, summarise(_exact_rows(engine, alone, steps, world)))
    else:
        verdict = _rounded_verdict(trial, engine, alone, steps, world)
    verdict = replace(verdict, notes=tuple(notes), checks=(_describe(trial.options, world),))
    if verdict or alone is None or precision != "fp32":
        return verdict
    rows_in_pass = engine.micro_batch
    del alone, engine, model
    return replace(verdict, own_error=_error_against_itself(trial, steps, rows_in_pass, world.device))


def _describe(options: Options, world: World) -> str:
    is_cuda = world.device.type == "cuda"
    device = torch.cuda.get_device_name(world.device) if is_cuda else "the CPU"
    ranks = "1 rank"
    if world.size > 1:
        ranks = f"{world.size} ranks over {'NCCL' if is_cuda and 'nccl' in dist.get_backend_config() else 'gloo'}"
    shares = f", cp={options.cp}" * (options.cp > 1)
    return f"{options.precision} on {device}: {ranks}, ep={options.ep}, tp={options.tp}, pp={options.pp}{shares}"


def _exact_rows(engine: Engine, alone: Alone | None, steps: list[Case], world: World) -> list[Row]:
    rows = []
    for step in steps:
        gaps, _ = _step(engine, alone, step, world)
        rows += [worst(quantity, step.name, each) for quantity, each in gaps.items()]
        if alone:
            alone.update()
    floats = [weight for weight in engine.rank_state.weights if weight.dtype.is_floating_point]
    last = _stored_gaps(floats, masters(floats), alone.weights() if alone else None, world)
    return [*rows, worst("weights", "last step", last)]


def _rounded_verdict(trial: Trial, engine: Engine, alone: Alone | None, steps: list[Case], world: World) -> Verdict:
    """The layout and the unmodified model both run in 16 bits, and each is compared with the model in fp32.

    All three start each step from the layout's weights. Otherwise they would drift apart, and the bounds would grow.
    """
    parameters = [weight for weight in engine.rank_state.weights if weight.trainable]
    precision = trial.options.precision
    rows = []
    own_errors = []
    rounded = trial.alone(world.device, precision) if alone else None
    with pinned_choices(engine.model, *(each.model for each in (alone, rounded) if each), alike=trial.options.cp > 1):
        for step in steps:
            gaps, numbers = _step(engine, alone, step, world)
            gatherer = Gatherer(parameters, masters(parameters), world)
            after: Any = {weight.name: gatherer.fetch(Piece(weight, torch.float32), 0) for weight in parameters}
            if alone is None or rounded is None:
                continue
            own = _own_gaps(rounded, alone, step, numbers, engine)
            before = {name: each.to("cpu", copy=True) for name, each in alone.weights().items() if name in after}
            expected, own_change = (_update_to(after, before, model) for model in (alone, rounded))
            gaps["update"] = _as_one(_tensor_gaps({name: after[name] - before[name] for name in after}, expected))
            own["update"] = _as_one(_tensor_gaps(own_change, expected))
            for quantity, each in gaps.items():
                bounds = rounding_bounds(own[quantity], precision)
                rows.append(worst(f"{precision} {quantity}", step.name, each, bounds))
                own_errors += [] if bounds else [typical_error(own[quantity])]
    return Verdict(trial.subject, summarise(rows), max(own_errors, default=None))


def _own_gaps(rounded: Alone, alone: Alone, step: Case, numbers: Mapping[str, float], engine: Engine) -> Gaps:
    """The largest of three draws: where terms cancel, one draw of a rounding error can be a tenth of the next."""
    largest: Gaps = {}
    # A loss scale that is no power of two changes every rounding in backward, and nothing else.
    for factor in (1.0, 1.3, 1.7):
        # Well below the engine's scale, so that this model does not overflow where the engine did not.
        others = _backward(rounded, step, engine.micro_batch, factor * max(1.0, engine.loss_scale / 16))
        draw = _number_gaps(others, numbers) | {"gradients": _tensor_gaps(rounded.gradients(), alone.gradients())}
        largest = {
            quantity: {name: max(gap, largest.get(quantity, gaps)[name]) for name, gap in gaps.items()}
            for quantity, gaps in draw.items()
        }
    return largest


def _as_one(gaps: Mapping[str, Gap]) -> dict[str, Gap]:
    return {"": Gap(*(math.hypot(*column) for column in zip(*gaps.values(), strict=True)))}


def _update_to(after: Tensors, before: Tensors, alone: Alone) -> Tensors:
    """Returns the change that the model's own update makes, and leaves it with the weights `after`."""
    alone.update()
    weights = alone.weights()
    change = {name: weights[name].cpu() - before[name] for name in after}
    for name, whole in after.items():
        weights[name].copy_(whole)
    return change


def _step(engine: Engine, alone: Alone | None, step: Case, world: World) -> tuple[Gaps, dict[str, float]]:
    """The engine's whole step beside the model's backward. Returns the gaps, and the model's own numbers."""
    while True:
        with routing_of(step, engine.model):
            engine.forward_backward(step.batch)
        scale = engine.loss_scale
        gradients = {weight: gradient.cpu() for weight, gradient in engine.rank_state.gradients()}
        report = engine.update()
        # fp16 skips steps until it has found its loss scale.
        if engine.loss_scale >= scale:
            break
    numbers = _backward(alone, step, engine.micro_batch) if alone else {}
    trainable = [weight for weight in engine.rank_state.weights if weight.trainable]
    gaps = _stored_gaps(trainable, gradients, alone.gradients() if alone else None, world)
    return _number_gaps(vars(report), numbers) | {"gradients": gaps}, numbers


def _backward(alone: Alone, step: Case, rows_in_pass: int | None, loss_scale: float = 1.0) -> dict[str, float]:
    with routing_of(step, alone.model):
        return alone.backward(step.batch, rows_in_pass, loss_scale)


def _is_random(alone: Alone, trial: Trial, device: torch.device) -> bool:
    # A mistake in the batch gets the message that training would give.
    batch = trial.batches[0]
    loss_fn = trial.hooks.get("loss_fn")
    loss, counter = choose_loss(alone.model, Options(), loss_fn, trial.hooks.get("count_fn"))
    ModelInputs(alone.model, counter, has_loss_fn=loss_fn is not None).check(batch)
    loss.check(CheckedBatch(batch, False, batch, batch))
    losses = []
    for seed in (1, 2):
        with seeded(seed, device), torch.no_grad():
            try:
                losses.append(float(alone.summed_loss(trial.batches[0])))
            except SennitError:
                raise
            except Exception as error:  # The model's own code can raise anything.
                raise ModelError(
                    f"The unmodified model fails in one process ({error!r}), so there is nothing to compare with. "
                    "Check the batch or, for a shrunk model, use --full."
                ) from error
    return abs(losses[0] - losses[1]) > 1e-6 * abs(losses[0])


def _number_gaps(got: Mapping[str, Any], expected: Mapping[str, float]) -> Gaps:
    return {QUANTITIES[name]: {"": Gap(abs(got[name] - value), abs(value))} for name, value in expected.items()}


def _tensor_gaps(got: Tensors, expected: Tensors) -> dict[str, Gap]:
    return {name: Gap(float((got[name] - each).norm()), float(each.norm())) for name, each in expected.items()}


def _stored_gaps(
    weights: list[Weight], parts: Mapping[Weight, Values], wholes: Tensors | None, world: World
) -> dict[str, Gap]:
    """Each rank compares all that it stores, so that a copy which has drifted from its owner shows too."""
    squares = torch.zeros(2, len(weights), dtype=torch.float64)
    sizes = []
    for place, weight in enumerate(weights):
        whole = torch.empty(weight.shape) if wholes is None else wholes[weight.name].cpu().float().contiguous()
        sizes.append(float(world.control.broadcast(whole).double().norm()))
        if weight in parts:
            expected = torch.empty(weight.region.shape)
            weight.region.take(whole, expected)
            squares[int(weight.owned), place] = (
                (parts[weight][(slice(None),) * len(weight.shape)].detach().cpu() - expected).double().square().sum()
            )
    copies, owned = world.control.all_gather(squares).unbind(1)
    differences = torch.maximum(owned.sum(dim=0), copies.amax(dim=0)).sqrt().tolist()
    return {weight.name: Gap(*gap) for weight, *gap in zip(weights, differences, sizes, strict=True)}


def _error_against_itself(trial: Trial, steps: list[Case], rows_in_pass: int | None, device: torch.device) -> float:
    plain = trial.alone(device)
    reordered = trial.alone(device)
    gaps = []
    for step in steps:
        numbers = _backward(plain, step, rows_in_pass)
        with ReversedSums():
            others = _backward(reordered, step, rows_in_pass)
        gaps += [*_number_gaps(others, numbers).values(), _tensor_gaps(reordered.gradients(), plain.gradients())]
        plain.update()
        reordered.update()
    return max(worst("", "", each).error for each in (*gaps, _tensor_gaps(reordered.weights(), plain.weights())))
