"""One training step, from top to bottom.

1. `forward_backward` checks the batch and cuts this rank's micro-batches from it.
2. `run_passes` takes this rank's tokens of each through `forward` and backward: in turn, or as a pipeline's stage.
3. `update` sums the step's numbers over the ranks, clips, and steps the optimizer.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import cache, cached_property, partial, reduce
from typing import Any

import torch
from torch import Tensor

from sennit.core.randomness import Randomness
from sennit.core.stopwatch import Stopwatch
from sennit.core.torch_private import tree_map_only
from sennit.core.weights import weights_in
from sennit.engine.guards import BlockOrder, check_parameters
from sennit.engine.report import Report, add_sums, merge
from sennit.errors import OptionError
from sennit.model import traits
from sennit.model.blueprint import Blueprint
from sennit.model.host_checks import HostChecks
from sennit.model.separation import is_swayed_by_padding
from sennit.objective.batch import Batch, MicroBatch, Share, padding_mask
from sennit.objective.objective import Held, Objective, Tally, Wanted
from sennit.objective.padding import most_labels, needed_tokens, trimmed
from sennit.objective.routing import RouterCounts, Routing
from sennit.objective.trials import Trials
from sennit.options import Options
from sennit.parallel.apply import Parallel
from sennit.parallel.context.documents import next_labels
from sennit.parallel.expert.rebalance import Rebalancer
from sennit.parallel.pipeline.apply import Pass
from sennit.parallel.zero.optimizer import moments_of
from sennit.parallel.zero.update import LossScale, Updater

log = logging.getLogger("sennit")


class Step:
    def __init__(
        self,
        blueprint: Blueprint,
        parallel: Parallel,
        objective: Objective,
        optimizer: Any,
        options: Options,
        seed: int,
    ) -> None:
        self.blueprint, self.parallel, self.objective, self.model = blueprint, parallel, objective, blueprint.model
        self.world, self.device = parallel.world, parallel.world.device
        self.storage, self.groups = parallel.storage, parallel.groups
        scale = LossScale.for_precision(options.precision)
        self.updater = Updater(blueprint.weights, self.storage, optimizer, options.clip, scale)
        moments, every = partial(moments_of, optimizer), options.rebalance_every
        self.rebalancer = Rebalancer(parallel.experts, moments, self.groups.layout, self.world, every)
        self.randomness = Randomness(seed, self.device, self.groups.along("cp").index)
        self.stopwatch = Stopwatch(self.device)
        self._trials = Trials(objective, blueprint, self.world, self.groups, options, self._trial_loss)
        self.teacher: Step | None = None
        self.options = options
        self._skips_padding = traits.is_stock_language_model(blueprint.skeleton)
        # Rows of other lengths would each need a new graph or schedule, or would get other rotary angles.
        self.trims_rows = not (options.compile or parallel.pipeline or objective.balancing.rotaries)
        self._block_order = _block_order(blueprint, parallel)
        waits = self.device.type != "cpu" and traits.stock_model(self.model) is not None
        self._host_checks = HostChecks(blueprint.blocks) if waits else None

    def forward_backward(self, batch: Batch, local: bool) -> Tally:
        if not any(weight.trainable for weight in self.blueprint.weights):
            raise OptionError("This engine has no optimizer, so it cannot train. Use evaluate, log_probs or predict.")
        check_parameters(self.blueprint.weights)
        with self.stopwatch.timing("sync"):
            tally = self.begin(batch, local)
        with torch.enable_grad(), self.stopwatch.timing("backward"):
            self.run_passes(tally, self.updater.scale.value)
        self.randomness.rounds += 1
        return tally

    def begin(self, batch: Batch, local: bool, wanted: Wanted = Wanted.LOSS) -> Tally:
        """The ranks compare their batches and count the labels. Each takes its micro-batches."""
        task, cutter = self.objective.task, self.objective.cutter
        row, count = cutter.agree(batch, local), 0.0
        if self.teacher and wanted is Wanted.LOSS:
            self.teacher.objective.cutter.agree(_without_routes(batch), local)
        if row is not None and wanted is Wanted.LOG_PROBS:
            task.require_labels(row, by_token=True)
        if row is not None and wanted is Wanted.LOSS:
            task.require_labels(row)
            self._trials.run(row, batch, local)
            count = task.count(batch) if cutter.count_rows(batch) else 0
        return self.objective.new_tally(cutter.cut(batch, local, row, count), wanted)

    def run_passes(self, tally: Tally, loss_scale: float | None = None) -> None:
        """With a `loss_scale`, also runs backward."""
        if self.teacher and tally.wanted is Wanted.LOSS:
            tally.taught = self.teacher.teach(tally.share)
        if self.objective.balancing.is_global and tally.wanted is Wanted.LOSS:
            self._count_ahead(tally)
        self._run(tally.share.micro_batches, tally, loss_scale)

    def _count_ahead(self, tally: Tally) -> None:
        """A global balance term needs the whole batch's counts before the first backward, so passes run ahead for them.

        Outside a pipeline all ranks finish their first forward together, and that one counts for itself.
        """
        mine, pipeline = RouterCounts(), self.parallel.pipeline
        ahead = replace(self.objective.new_tally(tally.share), taught=tally.taught, router_counts=mine)
        with self.without_gradients(evaluating=False):
            self._run(tally.share.micro_batches[0 if pipeline else 1 :], ahead, None)
        tally.router_counts = mine

        @cache
        def batch_counts() -> RouterCounts:
            tally.router_counts = None
            on_host = {key: counts.cpu() for key, counts in mine.items() if self.groups.along("tp").index == 0}
            return self.to_device(add_sums(self.world.gather_objects(on_host)))

        tally.batch_counts = batch_counts
        if pipeline:
            batch_counts()

    def _run(self, micro_batches: list[MicroBatch], tally: Tally, loss_scale: float | None) -> None:
        pipeline = self.parallel.pipeline
        if pipeline is None or not micro_batches:
            for micro in micro_batches:
                loss = self.forward(self._hold(micro, tally), tally, lambda sums, loss_of: loss_of(sums))
                if loss_scale is not None:
                    self.storage.before_backward(is_last=micro is micro_batches[-1])
                    (loss * loss_scale).backward()
            return
        missing = pipeline.scheduler.fitting_count(len(micro_batches)) - len(micro_batches)
        fillers = [replace(micro_batches[-1], is_filler=True)] * missing
        passes = [
            Pass(
                self.objective.task.inputs(held.tokens, held.gives_labels),
                partial(self.forward, held, tally),
                partial(self.randomness.of, held.micro.number),
            )
            for held in (self._hold(micro, tally) for micro in micro_batches + fillers)
        ]
        pipeline.run(passes, sum(self.objective.widths) or 1, loss_scale, self.storage.before_backward)

    def teach(self, share: Share) -> Tally:
        """Runs a student's micro-batches as far as the head. Only their hidden states are kept."""
        own = [replace(micro, inputs=_without_routes(micro.inputs)) for micro in share.micro_batches]
        tally = self.objective.new_tally(replace(share, micro_batches=own), Wanted.TEACHING)
        tally.head = {} if self.options.zero == 3 else None
        with self.without_gradients():
            self.run_passes(tally)
        return tally

    def _hold(self, micro: MicroBatch, tally: Tally) -> Held:
        """Leaves out the padding that nothing needs, and other ranks' tokens."""
        task, context = self.objective.task, self.parallel.context
        reads_output = tally.wanted is Wanted.OUTPUTS or (tally.wanted is Wanted.LOSS and task.reads_output)
        is_own = tally.wanted is Wanted.LOSS and task.uses_own_loss and context.group.size == 1
        tokens: Batch = task.for_model(micro.inputs)
        # transformers' own checkpointing, if turned on since, would run a block again without knowing of the padding.
        may_skip = (
            not reads_output
            and self._skips_padding
            and not any(getattr(block, "gradient_checkpointing", False) for block in self.blueprint.blocks)
        )
        is_needed = needed_tokens(tokens) if may_skip else None
        if is_needed is not None and self._is_swayed_by_padding:
            is_needed = None
        if is_needed is not None and self.trims_rows:
            tokens, is_needed = trimmed(tokens, is_needed)
        documents = context.documents_of(tokens, reads_padding=reads_output)
        if not (reads_output or is_own):
            tokens = {**tokens, "shift_labels": next_labels(tokens)}
        if documents:
            tokens, is_needed = documents.share(tokens), documents.own_columns(is_needed, False)
        gives_labels = is_own or (reads_output and tally.wanted is Wanted.LOSS)
        return Held(micro, tokens, documents, is_needed, gives_labels, reads_output, may_skip)

    @cached_property
    def _is_swayed_by_padding(self) -> bool:
        """Such a model gets its rows just as they came. Rotary angles that follow the length are dealt with apart."""
        is_swayed = not self.objective.balancing.rotaries and is_swayed_by_padding(self.blueprint.skeleton)
        if is_swayed:
            log.warning(
                "%s gives a row another result when it is padded on the right, and so it does here. To learn what "
                "inference needs, pad on the left, or use rows with no padding.",
                type(self.model).__name__,
            )
        return is_swayed

    def forward(self, held: Held, tally: Tally, finish: Callable[..., Any]) -> Any:
        """One micro-batch. `finish` gets the balance terms' sums, and the function that makes the loss from those."""
        objective, task, micro = self.objective, self.objective.task, held.micro
        tokens = self.to_device(dict(held.tokens))
        # Counted as the user gave it, in host memory, so that the host does not wait for the device.
        count = task.count(micro.inputs) if held.gives_labels and not held.reads_output else None
        inputs = self.to_model(task.inputs(tokens, held.gives_labels, has_labels=count != 0))

        def then(output: Any, routing: Routing) -> Any:
            if not micro.is_filler:
                objective.watch.add_counts(routing, tally.counts)
                if tally.router_counts is not None:
                    routing.add_router_counts(tally.router_counts)
            routing.batch_counts = tally.batch_counts()
            if held.reads_output and tally.wanted is Wanted.LOSS:
                objective.show_router_logits(output, routing)
            task_loss = partial(objective.task_loss, held, tally, output, tokens, count)
            return finish(objective.term_sums(routing), partial(objective.loss, micro, tally, task_loss))

        with ExitStack() as during:
            if torch.is_grad_enabled():
                during.enter_context(self.stopwatch.timing("forward"))
            if not held.reads_output:
                bound = most_labels(held.tokens) if held.skips_padding and count != 0 else None
                during.enter_context(self.parallel.tensor.fusing_loss(bound))
            if held.is_needed is not None:
                during.enter_context(self.parallel.experts.only_for(self.to_device(held.is_needed.flatten())))
            during.enter_context(self.parallel.context.running(held.documents))
            during.enter_context(objective.replay.following(tokens.get("routed_experts")))
            if self._host_checks:
                unchanged = {key: held.tokens[key] for key in inputs if key in tokens and inputs[key] is tokens[key]}
                during.enter_context(self._host_checks.until_first_block(inputs, unchanged))
            return self.call_model((), inputs, padding_mask(tokens), micro.number, then)

    def call_model(self, args: Any, kwargs: Any, is_token: Tensor | None, number: int, then: Callable[..., Any]) -> Any:
        """Every pass goes through here, a hand-written loop's too. Returns `then(output, routing)`.

        `number` picks the pass's random numbers. `then` runs inside FSDP's root, so the head is still gathered.
        """

        # Where weights stay gathered, one rank may evaluate by itself.
        may_be_alone = self.storage.stays_gathered and not (torch.is_grad_enabled() and self.model.training)

        def run() -> Any:
            with self._block_order.of_a_pass() if self._block_order and not may_be_alone else nullcontext():
                return self.model(*args, **kwargs)

        with self.randomness.of(number), self.objective.watch.watching(is_token, self.groups.along("cp")) as routing:
            return self.parallel.root(lambda: then(run(), routing))

    def update(self, tallies: Sequence[Tally], earlier: Report | None) -> Report:
        """`earlier` reports the passes since the last update that are not in `tallies`."""
        with self.stopwatch.timing("sync"):
            reports, survey = self.all_reduce(tallies, self.updater.survey(self.device))
        report = reduce(merge, reports, earlier)
        with self.stopwatch.timing("update"):
            norm, skipped = self.updater.apply(survey)
        if report and not skipped:
            self.rebalancer.note(report.tokens_per_expert)
            if self.objective.balancing.bias:
                self.objective.balancing.bias.update(report.tokens_per_expert)
        with self.stopwatch.timing("sync"):
            if self.rebalancer.after_update(self.updater.steps):
                self.storage.refresh()
        return replace(report or Report(), grad_norm=norm, skipped=skipped)

    def all_reduce(self, tallies: Sequence[Tally], *others: Tensor) -> tuple[list[Report], Tensor]:
        """Each tally's report, and the sum of `others`. All travel in one collective, so the host waits once."""
        # TP ranks have seen the same tokens, and CP ranks have the same losses. So the first speaks for all.
        tp, cp = (self.groups.along(axis).index for axis in ("tp", "cp"))
        vectors = [
            torch.cat([torch.zeros_like(tally.losses) if tp or cp else tally.losses, tally.counts.double() * (not tp)])
            for tally in tallies
        ]
        sums = self.world.everyone.all_reduce(torch.cat([*vectors, *others])).cpu()
        *by_tally, rest = sums.split([*map(len, vectors), sum(map(len, others))])
        return list(map(self._report, tallies, by_tally)), rest

    def _report(self, tally: Tally, sums: Tensor) -> Report:
        loss, *values = sums[: len(tally.losses)].tolist()
        *layers, dropped = sums[len(tally.losses) :].long().split(self.objective.watch.sizes)
        terms = {term.name: value for term, value in zip(self.objective.terms, values, strict=True)}
        counts = tuple(tuple(layer.tolist()) for layer in layers)
        share = int(dropped) / max(1, sum(map(sum, counts)))
        tokens, by_rank = round(tally.share.count), self.rebalancer.tokens_per_rank(counts)
        if self.objective.task.token_loss_fn:
            speaks = not any(self.groups.along(axis).index for axis in ("tp", "cp"))
            mine = {name: float(value) for name, value in tally.sums.items() if speaks}
            terms["sums"] = add_sums(self.world.gather_objects(mine))
        return Report(loss, tokens=tokens, dropped=share, tokens_per_expert=counts, tokens_per_rank=by_rank, **terms)

    def run_without_gradients(self, tally: Tally, evaluating: bool = True) -> Report:
        with self.without_gradients(evaluating):
            self.run_passes(tally)
        return self.all_reduce([tally])[0][0]

    @contextmanager
    def without_gradients(self, evaluating: bool = True) -> Iterator[None]:
        modes = {module: module.training for module in self.model.modules()}
        try:
            if evaluating:
                self.model.eval()
            with torch.no_grad():
                yield
        finally:
            for module, training in modes.items():
                module.training = training

    def _trial_loss(self, share: Share, evaluating: bool) -> float:
        return self.run_without_gradients(self.objective.new_tally(share), evaluating).loss

    def to_device(self, values: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(self.device, non_blocking=True), values)

    def to_model(self, values: Any) -> Any:
        """On the device, and floats in the type of a pass."""
        dtype = self.blueprint.dtype
        return tree_map_only(
            Tensor, lambda each: each.to(dtype) if each.is_floating_point() else each, self.to_device(values)
        )


def _block_order(blueprint: Blueprint, parallel: Parallel) -> BlockOrder | None:
    """None where ranks cannot differ: transformers' own code runs every block, and a pipeline has traced them."""
    layout, model = parallel.groups.layout, blueprint.model
    if type(model).__module__.startswith("transformers.") or parallel.pipeline:
        return None
    with_collectives = [
        module
        for module in (*blueprint.blocks, *(layer.module for layer in parallel.experts.layers))
        if layout.ep * layout.tp > 1 or any(each.gathered_shape for each in weights_in(module, blueprint.weights))
    ]
    return BlockOrder(model, with_collectives, parallel.world) if with_collectives else None


def _without_routes(batch: Batch) -> Batch:
    """For a teacher, whose own routers choose. `routed_experts` are the student's."""
    return {key: value for key, value in batch.items() if key != "routed_experts"}
