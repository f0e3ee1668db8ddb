"""What each rank does in a run: take the steps, measure, save and export."""

import logging
import signal
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from typing import Any, NamedTuple, NoReturn

import torch
import transformers

from sennit.batching.batch import IGNORED, count_tokens
from sennit.core.heartbeat import Heartbeat
from sennit.core.memory import peak_memory
from sennit.core.phases import PHASES, WAIT
from sennit.core.world import World
from sennit.data.mix import Batch
from sennit.engine.report import Report
from sennit.errors import DivergenceError, StorageError
from sennit.plan.flops import tflops_per_rank
from sennit.train.divergence import DivergenceMonitor
from sennit.train.metrics import Metrics
from sennit.train.optimizer import learning_rate, set_rates
from sennit.train.progress import RunProgress
from sennit.train.save_clock import SaveClock
from sennit.train.settings import Job
from sennit.train.setup import Run, say, set_up
from sennit.train.slurm import requeue
from sennit.train.stopping import StopRequest
from sennit.train.trackers import start_trackers


def train_rank(job: Job) -> int:
    """Returns the signal that stopped the run, or 0 if it has finished."""
    heartbeat = Heartbeat(job.settings.rank_timeout, job.settings.step_timeout)
    with ExitStack() as cleanup, heartbeat.beating():
        world = World.join()
        if world.rank > 0:
            # Every rank would give the same warnings.
            logging.getLogger("sennit").setLevel(logging.ERROR)
            transformers.logging.set_verbosity_error()
        run = set_up(job, world, cleanup)
        return 0 if run is None else Loop(run, heartbeat, cleanup).finish()


class Notes(NamedTuple):
    """The same on all ranks."""

    stopped_by: int
    is_save_due: bool
    peak_memory: int
    """Of the fullest rank."""
    seconds: dict[str, float]
    """The ranks' mean, by phase. A save counts a step late."""


class Loop:
    def __init__(self, run: Run, heartbeat: Heartbeat, cleanup: ExitStack) -> None:
        self._run = run
        self._heartbeat = heartbeat
        self._cleanup = cleanup
        self._settings = run.job.settings
        self._world = run.world
        self._position = run.start
        self._leads = run.world.rank == 0
        self._metrics: Metrics | None = None
        self._stopwatch = run.stopwatch
        max_loss = self._settings.max_loss or run.objective.max_loss
        self._monitor = DivergenceMonitor(
            run.engine, max_loss, run.start.first_loss, run.start.step, run.batches.is_local
        )
        self._saved_step = run.start.step
        self._clock = SaveClock(60 * self._settings.save_minutes, lambda: run.engine.rank_state.last_save_seconds)

    def finish(self) -> int:
        self._heartbeat.progress()
        # It outlasts the heartbeat, or torchrun's SIGTERM after a death would end us before we had named the rank.
        stopped_by = self._take_steps(self._cleanup.enter_context(StopRequest()))
        if stopped_by:
            command = "The same command without --overwrite" if self._settings.overwrite else "The same command"
            say(self._world, f"Stopped and saved at step {self._position.step}. {command} resumes the run.")
            # The others wait, since torchrun ends all ranks once one has gone.
            with self._world.together():
                if self._leads and stopped_by == signal.SIGUSR1:
                    requeue()
        else:
            self._export()
        return stopped_by

    def _take_steps(self, stop: StopRequest) -> int:
        settings = self._settings
        start = self._run.start
        held_out = self._evaluate() if start.step == 0 else {}
        lines = [{"step": 0, **held_out}] if held_out else []
        with RunProgress(start.step, start.steps, visible=self._leads) as progress:
            for step in range(start.step + 1, start.steps + 1):
                with self._stopwatch.timing("data"):
                    batch, place = self._run.batches.batch_at(self._position)
                metrics, verdict = self._take_step(step, batch, place)
                progress.show(step, self._run.objective.shown_metrics[0], metrics)
                if step == start.steps or (settings.eval_every and step % settings.eval_every == 0):
                    with self._stopwatch.timing("evaluate"):
                        metrics |= self._evaluate()
                notes = self._compare_notes(stop.signal)
                stopped_by = notes.stopped_by
                metrics |= {"peak_memory_bytes": notes.peak_memory, "seconds": notes.seconds}
                is_last = stopped_by > 0 or step == start.steps
                saves = is_last or (
                    (step % settings.save_every == 0 or notes.is_save_due) and not self._monitor.is_doubtful
                )
                if saves and not verdict:
                    verdict = self._monitor.before_save(batch, is_end=step == start.steps)
                self._record([*lines, metrics], durable=saves)
                lines = []
                if verdict:
                    self._give_up(verdict)
                if saves:
                    with self._stopwatch.timing("save"):
                        self._save(background=self._run.saves_in_background and not is_last)
                if stopped_by:
                    return stopped_by
        return 0

    def _give_up(self, verdict: str) -> NoReturn:
        self._run.engine.wait_for_save()
        self._record([], durable=True)
        kept = f"The checkpoint of step {self._saved_step} is kept." if self._saved_step else "Nothing was saved."
        raise DivergenceError(f"The run stopped at step {self._position.step}, since {verdict} {kept}")

    def _compare_notes(self, signalled: int) -> Notes:
        """A collective, after each step. A signal may reach one rank only, and the ranks' clocks differ."""
        # The engine's wait replaces ours, so that it is the step's own, without that of an evaluation or a save.
        mine = self._stopwatch.take() | self._run.engine.seconds
        names = (*PHASES, WAIT)
        # The next save raises the error of one that has failed in the background, and that should not wait.
        is_due = self._clock.is_due() or self._run.engine.rank_state.has_save_failed
        note = [signalled, int(is_due), peak_memory(self._world.device), *(mine.get(name, 0.0) for name in names)]
        notes = self._world.control.all_gather(torch.tensor(note, dtype=torch.float64))
        stopped_by, is_any_due, peak = notes[:, :3].amax(dim=0).long().tolist()
        seconds = zip(names, notes[:, 3:].mean(dim=0).tolist(), strict=True)
        return Notes(stopped_by, bool(is_any_due), peak, {name: round(value, 6) for name, value in seconds if value})

    def _take_step(self, step: int, batch: Batch, place: int) -> tuple[dict[str, Any], str | None]:
        """Its metrics, and why the run must stop, if it must. `place` is the data's, after this batch."""
        run = self._run
        settings = self._settings
        lr = learning_rate(step, run.start.steps, settings)
        set_rates(run.optimizer, lr, settings)
        started = time.perf_counter()
        report = run.engine.step(batch, local=run.batches.is_local)
        seconds = time.perf_counter() - started
        tokens, flops = self._work_of(batch, report)
        verdict = self._monitor.after_step(step, batch, report)
        self._position = replace(self._position, step=step, place=place, first_loss=self._monitor.first_loss)
        self._heartbeat.progress()
        metrics = {
            "step": step,
            "loss": report.loss,
            "aux_loss": report.aux_loss,
            "grad_norm": report.grad_norm,
            "lr": lr,
            "tokens": report.tokens,
            "tokens_per_second": tokens / seconds,
            "tflops_per_rank": tflops_per_rank(flops, seconds, self._world.size),
            "skipped": report.skipped,
            "z_loss": report.z_loss,
            "dropped": report.dropped,
            "tokens_per_expert": report.tokens_per_expert,
            "tokens_per_rank": report.tokens_per_rank,
        } | run.batches.step_metrics(report)
        if report.shared_tokens:
            metrics["shared"] = report.shared_tokens / tokens
        if step == 1 and (lost := run.data.answers_lost()):
            metrics["answers_lost"] = lost
        return metrics, verdict

    def _work_of(self, batch: Batch, report: Report) -> tuple[float, float]:
        """A step's tokens and FLOPs, over all ranks."""
        run = self._run
        labels = int((batch["labels"] != IGNORED).sum()) if "labels" in batch else 0
        tokens = count_tokens(batch) if report.shared_tokens or run.batches.is_local else batch["input_ids"].numel()
        work = torch.tensor([tokens, run.flops.count(batch, labels, ())], dtype=torch.float64)
        if run.batches.is_local:
            # Several ranks may have the same rows.
            work = self._world.control.all_reduce(work) * run.engine.data_ranks / self._world.size
        all_tokens, flops = work.tolist()
        flops += run.flops.of_experts(report.tokens_per_expert)
        return all_tokens, flops * (1 - report.shared_tokens / max(1, all_tokens))

    def _evaluate(self) -> dict[str, Any]:
        """The held-out metrics and the samples, if there are any."""
        run = self._run
        means = run.batches.evaluate(run.engine)
        self._heartbeat.progress()
        if means:
            means = run.objective.held_out_metrics(means)
            shown = [_show(name, means[name]) for name in run.objective.shown_metrics if name in means]
            say(self._world, f"step {self._position.step}: held-out {', '.join(shown)}")
        samples = {"samples": run.sample_prompts.sample(run.engine)} if run.sample_prompts else {}
        return {f"held_out_{name}": mean for name, mean in means.items()} | samples

    def _record(self, lines: list[dict[str, Any]], durable: bool) -> None:
        with self._world.together():
            if self._leads:
                # What the folder holds gives way only to a run that has shown that it can take a step.
                self._metrics = self._metrics or self._begin_writing()
                for line in lines:
                    self._metrics.record(line, durable)
                if durable:
                    self._run.folder.send_working_files()

    def _begin_writing(self) -> Metrics:
        run = self._run
        folder = self._run.folder
        if run.start.step == 0:
            folder.clear()
        if self._settings.overwrite:
            say(self._world, "If this run stops, resume it without --overwrite, which would erase it.")
        length = {} if self._settings.epochs else {"steps": run.start.steps}
        folder.store_options(options := run.job.values() | length | {"micro_batch": run.start.micro_batch})
        metrics = Metrics(
            folder.working_metrics(), run.start.step, start_trackers(self._settings, folder, options, run.start.step)
        )
        self._cleanup.callback(metrics.close)
        folder.store_tokenizer(run.data.target.tokenizer, run.generation)
        run.batches.store(folder)
        return metrics

    def _save(self, background: bool) -> None:
        run = self._run
        extra = {"trainer": asdict(replace(self._position, micro_batch=run.engine.micro_batch))}
        keep = None if self._monitor.is_doubtful else self._settings.keep
        self._clock.restart()
        try:
            run.engine.save(run.folder.checkpoints, extra=extra, keep=keep, background=background)
        except StorageError as error:
            raise StorageError(f"{error} Once that is put right, the same command resumes the run.") from None
        self._saved_step = self._position.step
        self._heartbeat.progress()

    def _export(self) -> None:
        run = self._run
        folder = self._run.folder
        with self._world.together():
            if self._leads:
                if not folder.has_tokenizer:
                    folder.store_tokenizer(run.data.target.tokenizer, run.generation)
                folder.new_draft()
        run.engine.export(folder.draft, self._settings.export_dtype, merge=self._settings.merge)
        with self._world.together():
            if self._leads:
                folder.finish_export(self._position.export_label(self._settings))
        if run.also_merges:
            self._export_merged()
        if skipped := self._monitor.skipped:
            say(
                self._world,
                f"Steps skipped, whose gradient was not finite: {len(skipped):,}. The first was step {skipped[0]}.",
            )
        say(self._world, f"The model is in {folder.model}, and the metrics are in {folder.metrics}.")

    def _export_merged(self) -> None:
        """It comes last, so that a disk that is too small for it costs nothing else."""
        folder = self._run.folder
        with self._world.together():
            if self._leads:
                folder.new_draft()
        try:
            self._run.engine.export(folder.draft, self._settings.export_dtype, merge=True)
        except StorageError as error:
            raise StorageError(
                f"{error} The adapter in {folder.model} is whole, and the same command tries the merged model again."
            ) from None
        with self._world.together():
            if self._leads:
                folder.finish_merged(self._position.export_label(self._settings))
        say(self._world, f"The merged model, for inference servers, is in {folder.merged}.")


def _show(name: str, value: float) -> str:
    return f"{name} {value:,.2f}" if name == "perplexity" else f"{name} {value:.3f}"
