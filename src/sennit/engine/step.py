"""A batch's way from `Engine.step` to the optimizer, in the order of this file.

1. `forward_backward` checks the batch, counts its labels, and cuts this rank's micro-batches from it.
2. `run_passes` finds the prefixes that rows share, and takes each micro-batch through forward and backward.
3. `_forward` is one pass. It runs the model's own `forward`, in which the kinds of parallelism have their patches.
4. `_total_loss` divides the pass's summed loss by the whole batch's count, and adds the balance terms.
5. `update` finishes the gradients' sums over the ranks, clips them, and steps the optimizer.

Evaluation, `predict`, `log_probs` and a teacher take the same way, without gradients, each with its own `Loss`.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from sennit.batching.agreement import BatchChecker
from sennit.batching.batch import Batch, count_rows, padding_mask, to_device
from sennit.batching.count import LossCounter
from sennit.batching.inputs import ModelInputs
from sennit.batching.micro_batches import Batcher, MicroBatch, RankBatch
from sennit.core.randomness import Randomness
from sennit.core.stopwatch import Stopwatch
from sennit.core.torch_private import tree_map_only
from sennit.engine.accumulation import Accumulation
from sennit.engine.documents import DocumentMode
from sennit.engine.first_batches import FirstBatchTrials
from sennit.engine.metrics import MetricsReducer, StepMetrics
from sennit.engine.pass_inputs import PassInputs, PassPreparer
from sennit.engine.prefixes import PrefixSharing
from sennit.engine.refusals import BlockOrder, check_parameters
from sennit.engine.report import Report, merge
from sennit.engine.update import Updater
from sennit.errors import OptionError, SennitError
from sennit.losses.base import Loss, PassContext
from sennit.losses.fused_head import FusedHead
from sennit.losses.readouts import Readout
from sennit.model.speed.host_checks import HostChecks
from sennit.options import Options
from sennit.parallel.apply import Parallel
from sennit.parallel.blueprint import Blueprint
from sennit.parallel.expert.rebalance import Rebalancer
from sennit.parallel.pipeline.apply import Pass, PipelineParallel
from sennit.parallel.pipeline.stage import StagePass
from sennit.routing.balancing import Balancing
from sennit.routing.global_counts import GlobalCounts
from sennit.routing.recorder import Routing, RoutingRecorder
from sennit.routing.replay import RouterReplay


@dataclass(frozen=True)
class BatchState:
    """What the passes of one batch share."""

    batch: RankBatch
    loss: Loss
    metrics: StepMetrics
    global_counts: GlobalCounts | None


@dataclass(kw_only=True, eq=False, repr=False)
class Step:
    """Runs all of an engine's steps. `parallelize` makes it, and its parts."""

    options: Options
    blueprint: Blueprint
    parallel: Parallel
    # Before the passes.
    checker: BatchChecker
    counter: LossCounter
    batcher: Batcher
    prefixes: PrefixSharing
    preparer: PassPreparer
    # In a pass.
    model_inputs: ModelInputs
    documents: DocumentMode
    replay: RouterReplay
    recorder: RoutingRecorder
    head: FusedHead
    host_checks: HostChecks | None
    block_order: BlockOrder | None
    loss: Loss
    balancing: Balancing
    randomness: Randomness
    # After the passes.
    accumulation: Accumulation
    reducer: MetricsReducer
    updater: Updater
    rebalancer: Rebalancer

    def __post_init__(self) -> None:
        self.model = self.blueprint.model
        self.world = self.parallel.world
        self.device = self.world.device
        self.stopwatch = Stopwatch(self.device)
        self.trials = FirstBatchTrials(self)

    def forward_backward(self, batch: Batch, local: bool) -> StepMetrics:
        with self.stopwatch.timing("sync"):
            rank_batch = self.count_and_cut(batch, local)
        return self.train_on(rank_batch)

    def count_and_cut(self, batch: Batch, local: bool) -> RankBatch:
        """A collective: the ranks compare their batches, and each takes its micro-batches."""
        checked = self.checker.check(batch, local)
        self.loss.check(checked)
        # On the first batches this may run the model, to learn how its labels count and whether its rows may be cut.
        self.trials.run(checked)
        count = self.counter.count(batch) if count_rows(checked.by_row) else 0
        may_share = self.prefixes.is_on and self.loss.takes_trees
        return self.batcher.cut(checked, count, self.prefixes.work_of if may_share else None)

    def train_on(self, batch: RankBatch) -> StepMetrics:
        if not any(weight.trainable for weight in self.blueprint.weights):
            raise OptionError("This engine has no optimizer, so it cannot train. Use evaluate, log_probs or predict.")
        check_parameters(self.blueprint.weights)
        # Each forward inside is timed for itself, so what is left over is backward.
        with self.accumulation.running_backward(), torch.enable_grad(), self.stopwatch.timing("backward"):
            metrics = self.run_passes(batch, self.loss, self.updater.scale.value)
        self.randomness.rounds += 1
        return metrics

    def run_passes(self, batch: RankBatch, loss: Loss, loss_scale: float | None = None) -> StepMetrics:
        """With a `loss_scale`, each forward is followed by its backward."""
        batch = self.prefixes.with_trees(batch, loss)
        # Two things need whole passes beforehand: a teacher's predictions, and a global balance term's counts.
        loss = loss.for_batch(batch)
        global_counts = None
        if self.balancing.is_global and not isinstance(loss, Readout):
            global_counts = self._count_ahead(batch, loss)
        state = BatchState(batch, loss, self.reducer.zeros(batch.count, loss.reports_sums), global_counts)
        self._run_schedule(batch.micro_batches, state, loss_scale)
        return state.metrics

    def _run_schedule(self, micro_batches: list[MicroBatch], state: BatchState, loss_scale: float | None) -> None:
        if self.parallel.pipeline and micro_batches:
            self._run_as_stages(self.parallel.pipeline, micro_batches, state, loss_scale)
            return
        for micro_batch in micro_batches:
            total = self._forward(self.preparer.prepare(micro_batch, state.loss), state)
            if loss_scale is not None:
                self.parallel.storage.before_backward(is_last=micro_batch is micro_batches[-1])
                (total * loss_scale).backward()

    def _run_as_stages(
        self, pipeline: PipelineParallel, micro_batches: list[MicroBatch], state: BatchState, loss_scale: float | None
    ) -> None:
        """PyTorch's schedule decides when each stage of each micro-batch runs. It calls `_forward` for that."""
        missing = pipeline.scheduler.fitting_count(len(micro_batches)) - len(micro_batches)
        fillers = [replace(micro_batches[-1], is_filler=True)] * missing
        passes = []
        for micro_batch in micro_batches + fillers:
            inputs = self.preparer.prepare(micro_batch, state.loss)
            keywords = self._keywords(inputs.tokens, micro_batch, state.loss)
            seeding = partial(self.randomness.of, micro_batch.number)
            passes.append(Pass(keywords, partial(self._forward, inputs, state), seeding))
        pipeline.run(passes, self.balancing.width, loss_scale, self.parallel.storage.before_backward)

    def _forward(self, inputs: PassInputs, state: BatchState, stage: StagePass | None = None) -> Any:
        """The objective of one micro-batch or, from a stage that is not the last, the message for the next."""
        timing = self.stopwatch.timing("forward") if torch.is_grad_enabled() else nullcontext()
        with timing, self.randomness.of(inputs.micro_batch.number):
            # FSDP keeps the head gathered only while its root runs, and a fused loss needs the head.
            return self.parallel.root(partial(self._forward_in_root, inputs, state, stage))

    def _forward_in_root(self, inputs: PassInputs, state: BatchState, stage: StagePass | None) -> Any:
        tokens = to_device(dict(inputs.tokens), self.device)
        # In a tree, a token counts once for each row that has it.
        counts = tokens["real_tokens"] if inputs.micro_batch.tree else padding_mask(tokens)
        routing = Routing.before_pass(counts, self.parallel.groups.along("cp"))
        context = PassContext(inputs.micro_batch, tokens, inputs.documents, routing, self.device)
        keywords = self.to_model(self._keywords(tokens, inputs.micro_batch, state.loss))

        with ExitStack() as during:
            if not state.loss.reads_output:
                during.enter_context(self.head.lazy(inputs.most_labels))
            if inputs.is_needed is not None:
                during.enter_context(self.parallel.experts.only_for(to_device(inputs.is_needed.flatten(), self.device)))
            during.enter_context(self.documents.running(inputs.documents))
            during.enter_context(self.replay.following(tokens.get("routed_experts")))
            if self.host_checks:
                during.enter_context(self.host_checks.until_first_block(tokens, inputs.tokens))
            output = self.call_model((), keywords, routing)

        if not inputs.micro_batch.is_filler:
            self.recorder.add_counts(routing, state.metrics.counts)
        if state.global_counts:
            state.global_counts.after_forward(routing, inputs.micro_batch.is_filler)
        balance_sums = self.balancing.sums(routing, self.device)
        if stage is None:
            return self._total_loss(output, balance_sums, context, state)

        balance_sums = stage.carried + balance_sums
        if not stage.is_last:
            return stage.message(balance_sums)
        try:
            return self._total_loss(output, balance_sums, context, state)
        except SennitError as error:
            return stage.fail_later(error)

    def _keywords(self, tokens: Batch, micro_batch: MicroBatch, loss: Loss) -> dict[str, Any]:
        with_labels = loss.gives_labels and micro_batch.tree is None
        return self.model_inputs.keywords(tokens, with_labels) | loss.model_keywords(micro_batch)

    def call_model(self, args: Any, kwargs: Any, routing: Routing) -> Any:
        """The model's own `forward`. What its routers do goes into `routing`. A hand-written loop comes here too.

        The parallelism happens inside. FSDP's hooks gather each block (`parallel/zero/apply.py`), the experts are
        dispatched to (`parallel/expert/layer.py`), and split layers all-reduce (`parallel/tensor/split.py`). In a
        pipeline only this stage's blocks run (`parallel/pipeline/stage.py`), and before the last the result is None.
        """
        # Where weights stay gathered, one rank may evaluate by itself.
        may_be_alone = self.parallel.storage.stays_gathered and not (torch.is_grad_enabled() and self.model.training)
        in_step = self.block_order.of_a_pass() if self.block_order and not may_be_alone else nullcontext()
        with self.recorder.recording(routing), in_step:
            return self.model(*args, **kwargs)

    def _total_loss(self, output: Any, balance_sums: Tensor, context: PassContext, state: BatchState) -> Tensor:
        """This micro-batch's part of the whole batch's objective. After this, gradients are only ever summed."""
        micro_batch = context.micro_batch
        is_real = not micro_batch.is_filler
        summed_loss, reported = state.loss(output, context)
        total = summed_loss * (is_real * state.batch.loss_share(micro_batch))
        state.metrics.losses[0] += total.detach()
        if is_real:
            state.metrics.add_sums(reported)
            state.metrics.shared_tokens += micro_batch.tree.saved if micro_batch.tree else 0
        if self.balancing.terms:
            values = self.balancing.values(balance_sums, state.batch.term_share(micro_batch), is_real)
            for place, (term, value) in enumerate(zip(self.balancing.terms, values, strict=True), start=1):
                state.metrics.losses[place] += value.detach()
                total = total + term.weight * value
        if is_real:
            state.metrics.by_micro_batch[micro_batch.number] = total.detach()
        return total

    def update(self, *unreported: StepMetrics) -> Report:
        """`unreported` are of batches whose numbers have not been all-reduced yet. They travel with the norm."""
        self.accumulation.refuse_stray()
        by_hand = [self.accumulation.by_hand] if self.accumulation.by_hand else []
        with self.stopwatch.timing("sync"):
            self.parallel.storage.finish_sums()
            mine = self.updater.gradient_stats(self.device)
            reports, gradient_stats = self.reducer.all_reduce([*unreported, *by_hand], mine)
        report = reduce(merge, reports, self.accumulation.report)

        with self.stopwatch.timing("update"):
            norm, skipped = self.updater.clip_and_step(gradient_stats)
        self.accumulation.reset()

        # The routers' counts move the selection biases, and experts between ranks.
        if report and not skipped:
            self.rebalancer.note(report.tokens_per_expert)
            if self.balancing.bias:
                self.balancing.bias.update(report.tokens_per_expert)
        with self.stopwatch.timing("sync"):
            if self.rebalancer.after_update(self.updater.steps):
                self.parallel.storage.refresh()
        return replace(report or Report(), grad_norm=norm, skipped=skipped)

    # Passes without gradients.

    def run_without_gradients(self, batch: RankBatch, loss: Loss, evaluating: bool = True) -> Report:
        with self.without_gradients(evaluating):
            metrics = self.run_passes(batch, loss)
        (report,), _ = self.reducer.all_reduce([metrics])
        return report

    def _count_ahead(self, batch: RankBatch, loss: Loss) -> GlobalCounts:
        """For `balance="global"`. `routing/global_counts.py` says why the first micro-batch can be left out."""
        counts = GlobalCounts(self.world, is_duplicate=self.parallel.groups.along("tp").index > 0)
        ahead = batch.micro_batches if self.parallel.pipeline else batch.micro_batches[1:]
        discarded = self.reducer.zeros(batch.count, loss.reports_sums)
        with self.without_gradients(evaluating=False):
            self._run_schedule(ahead, BatchState(batch, loss, discarded, counts), None)
        counts.is_running_ahead = False
        if self.parallel.pipeline:
            counts.add_up()
        return counts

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

    def to_model(self, values: Any) -> Any:
        """On the device, and floats in the type of a pass."""

        def cast_floats(tensor: Tensor) -> Tensor:
            return tensor.to(self.blueprint.dtype) if tensor.is_floating_point() else tensor

        return tree_map_only(Tensor, cast_floats, to_device(values, self.device))
