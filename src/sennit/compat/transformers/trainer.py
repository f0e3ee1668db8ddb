"""transformers' training loop and callbacks, on the engine's public calls."""

import math
import os
import time
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import torch
import transformers
from transformers import trainer_pt_utils, trainer_utils
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_callback import CallbackHandler

from sennit.compat.transformers.arguments import build_optimizer, engine_options, refuse_unsupported
from sennit.compat.transformers.batches import IGNORED, Batches
from sennit.compat.transformers.checkpoints import load_checkpoint, save_checkpoint
from sennit.core.paths import local_path
from sennit.core.world import World
from sennit.engine import Report, parallelize
from sennit.errors import DataError, OptionError

REQUESTS = ("should_training_stop", "should_epoch_stop", "should_save", "should_evaluate", "should_log")


class Trainer:
    """Takes the arguments of `transformers.Trainer`, and then any keywords of `parallelize`, such as `ep=8`."""

    state: Any
    control: Any
    log_metrics = trainer_pt_utils.log_metrics
    metrics_format = trainer_pt_utils.metrics_format
    save_metrics = trainer_pt_utils.save_metrics
    save_state = trainer_pt_utils.save_state

    def __init_subclass__(cls) -> None:
        for name in vars(cls):
            if hasattr(transformers.Trainer, name) and not hasattr(Trainer, name):
                raise OptionError(
                    f"{cls.__name__} overrides {name}, which Sennit's Trainer never calls. Pass loss_fn= for a loss of "
                    "your own, optimizers= for an optimizer, or use a callback."
                )

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        model_init: Any = None,
        compute_loss_func: Any = None,
        compute_metrics: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: Any = None,
        preprocess_logits_for_metrics: Any = None,
        **options: Any,
    ) -> None:
        self.args = args = args or transformers.TrainingArguments("tmp_trainer")
        refuse_unsupported(args)
        if compute_loss_func is not None:
            raise OptionError("Sennit's Trainer cannot honour compute_loss_func. Pass loss_fn=, which returns a sum.")
        if (model is None) == (model_init is None):
            raise OptionError("The Trainer needs either model or model_init. Pass one of the two.")
        if args.eval_strategy != "no" and eval_dataset is None:
            raise OptionError(f"eval_strategy={args.eval_strategy.value!r} has nothing to measure. Pass eval_dataset.")
        (transformers.enable_full_determinism if args.full_determinism else transformers.set_seed)(args.seed)
        self.model = model = model_init() if model is None else model
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.processing_class = processing_class
        self.compute_metrics = compute_metrics
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        pads = isinstance(processing_class, transformers.PreTrainedTokenizerBase)
        default = transformers.DataCollatorWithPadding(processing_class) if pads else transformers.default_data_collator
        self.data_collator = data_collator or default
        if pads and hasattr(model, "config"):
            trainer_utils.align_special_tokens(model, processing_class)

        self.optimizer, self.lr_scheduler = optimizers
        self.optimizer = self.optimizer or build_optimizer(args, model, optimizer_cls_and_kwargs)
        self.engine = parallelize(model, self.optimizer, **engine_options(args, model) | options)
        self._world = World.join()
        self._batches = Batches(args, model, self.data_collator, self.engine)
        self._rate = args.learning_rate

        progress = transformers.PrinterCallback if args.disable_tqdm else transformers.ProgressCallback
        trackers = get_reporting_integration_callbacks(args.report_to)
        everyone = [transformers.DefaultFlowCallback, *trackers, *(callbacks or ()), progress]
        self.callback_handler = CallbackHandler(everyone, model, processing_class, self.optimizer, self.lr_scheduler)
        self.add_callback = self.callback_handler.add_callback
        self.pop_callback = self.callback_handler.pop_callback
        self.remove_callback = self.callback_handler.remove_callback
        self._begin(transformers.TrainerState())
        local_path(args.output_dir).mkdir(parents=True, exist_ok=True)
        self._tell("on_init_end")

    def is_world_process_zero(self) -> bool:
        return self.engine.rank == 0

    def is_local_process_zero(self) -> bool:
        return int(os.environ.get("LOCAL_RANK", self.engine.rank)) == 0

    def train(self, resume_from_checkpoint: Any = None, ignore_keys_for_eval: Any = None) -> Any:
        args = self.args
        in_epoch = self._steps_in_epoch()
        steps = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * in_epoch)
        self.lr_scheduler = self.callback_handler.lr_scheduler = self.lr_scheduler or transformers.get_scheduler(
            args.lr_scheduler_type, self.optimizer, args.get_warmup_steps(steps), steps, args.lr_scheduler_kwargs
        )
        resumes = bool(resume_from_checkpoint)
        self._begin(
            load_checkpoint(self, resume_from_checkpoint, self._world) if resumes else transformers.TrainerState()
        )
        state = self.state
        started = time.time()
        losses: list[float] = []
        # A stream's epoch has no known length, so the stored run counted it in its own `max_steps`.
        epoch = int(state.epoch or 0)
        has_length = trainer_utils.has_length(self.train_dataset)
        done = round((state.epoch or 0) % 1 * (in_epoch if has_length else state.max_steps))
        state.max_steps = steps
        state.num_train_epochs = math.ceil(steps / in_epoch)
        state.train_batch_size = args.per_device_train_batch_size
        state.compute_steps(args, steps)
        self._tell("on_train_begin")
        if args.eval_on_start:
            self.evaluate()
        while state.global_step < steps and not self.control.should_training_stop:
            losses += self._run_epoch(epoch, 0 if args.ignore_data_skip else done, in_epoch)
            epoch = epoch + 1
            done = 0
            if epoch >= state.num_train_epochs and args.max_steps <= 0:
                break
        metrics = trainer_utils.speed_metrics("train", started, num_steps=len(losses))
        self.log(metrics := metrics | {"train_loss": fmean(losses or [0.0])})
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self.engine.load(state.best_model_checkpoint, optimizer=False)
        self._tell("on_train_end")
        return trainer_utils.TrainOutput(state.global_step, metrics["train_loss"], metrics)

    def evaluate(self, eval_dataset: Any = None, ignore_keys: Any = None, metric_key_prefix: str = "eval") -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(dataset, Mapping):
            parts = (self.evaluate(each, None, f"{metric_key_prefix}_{name}") for name, each in dataset.items())
            return {key: value for part in parts for key, value in part.items()}
        needs_logits = self.compute_metrics is not None and not self.args.prediction_loss_only
        self.log(metrics := self._measure(dataset, metric_key_prefix, needs_logits).metrics)
        self._tell("on_evaluate", metrics)
        return metrics

    def predict(self, test_dataset: Any, ignore_keys: Any = None, metric_key_prefix: str = "test") -> Any:
        output = self._measure(test_dataset, metric_key_prefix, needs_logits=True)
        self._tell("on_predict", output.metrics)
        return output

    def save_model(self, output_dir: Any = None) -> None:
        """Every rank must call it. The weights keep the types that they came in."""
        folder = output_dir or self.args.output_dir
        self.engine.export(folder, "source", overwrite=True)
        with self._world.together():
            tokenizer = self.processing_class or getattr(self.data_collator, "tokenizer", None)
            if tokenizer is not None and self.is_world_process_zero():
                tokenizer.save_pretrained(folder)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.state.epoch is not None:
            logs["epoch"] = self.state.epoch
        self.state.log_history.append(logs | {"step": self.state.global_step})
        self.control = self.callback_handler.on_log(self.args, self.state, self.control, logs)

    def _begin(self, state: Any) -> None:
        self.state = state
        self.control = transformers.TrainerControl()
        self._unlogged: list[Report] = []
        state.is_world_process_zero = self.is_world_process_zero()
        state.is_local_process_zero = self.is_local_process_zero()

    def _tell(self, event: str, *details: Any) -> None:
        """A request that a callback makes on one rank holds for all, or the others would wait for that rank."""
        self.control = getattr(self.callback_handler, event)(self.args, self.state, self.control, *details)
        votes = self._world.control.all_reduce(torch.tensor([int(getattr(self.control, name)) for name in REQUESTS]))
        vars(self.control).update(zip(REQUESTS, votes.bool().tolist(), strict=True))

    def _steps_in_epoch(self) -> int:
        steps = None if self.train_dataset is None else self._batches.steps_in_epoch(self.train_dataset)
        if self.train_dataset is None or steps == 0:
            raise DataError("There is not one batch to train on. Pass a train_dataset with more rows.")
        if steps is None and self.args.max_steps <= 0:
            raise OptionError("The train_dataset has no length, so the schedule has none. Set max_steps.")
        return steps or self.args.max_steps

    def _run_epoch(self, epoch: int, done: int, in_epoch: int) -> list[float]:
        losses = []
        self._tell("on_epoch_begin")
        for step, batch in enumerate(self._batches.for_training(self.train_dataset, epoch, done), start=done + 1):
            self.model.train()
            self._tell("on_step_begin")
            self._rate = float(self.optimizer.param_groups[0]["lr"])
            self.engine.forward_backward(batch, local=True)
            self._tell("on_pre_optimizer_step")
            self._unlogged.append(report := self.engine.update())
            self._tell("on_optimizer_step")
            if not report.skipped and not self._follows_metric:
                self.lr_scheduler.step()
            losses.append(report.loss)
            self.state.global_step = self.state.global_step + 1
            self.state.epoch = epoch + step / in_epoch
            self._tell("on_step_end")
            self._meet_requests()
            if self.control.should_epoch_stop or self.control.should_training_stop:
                break
        if not losses and not done:
            raise DataError("The train_dataset gave no batch in a whole epoch. Pass one that can be read again.")
        self._tell("on_epoch_end")
        self._meet_requests()
        return losses

    @property
    def _follows_metric(self) -> bool:
        return type(self.lr_scheduler).__name__ in ("ReduceLROnPlateau", "GreedyLR")

    def _meet_requests(self) -> None:
        if self.control.should_log and self._unlogged:
            reports = self._unlogged
            self._unlogged = []
            finite = [each for each in reports if math.isfinite(each.loss) or not self.args.logging_nan_inf_filter]
            logs = {name: fmean(getattr(each, name) for each in finite or reports) for name in ("loss", "aux_loss")}
            logs = logs if logs["aux_loss"] else {"loss": logs["loss"]}
            self.log(logs | {"grad_norm": reports[-1].grad_norm or 0.0, "learning_rate": self._rate})
        if self.control.should_evaluate:
            is_best = self._note_best(self.evaluate())
            self.control.should_save = is_best if self.args.save_strategy == "best" else self.control.should_save
        if self.control.should_save:
            save_checkpoint(self, self._world)
            self._tell("on_save")

    def _note_best(self, metrics: dict[str, float]) -> bool:
        if self.args.metric_for_best_model is None:
            return False
        state = self.state
        name = f"eval_{self.args.metric_for_best_model.removeprefix('eval_')}"
        if name not in metrics:
            raise OptionError(f"metric_for_best_model is {name}, and evaluation gives only {', '.join(metrics)}.")
        # Rank 0's value counts, since compute_metrics may draw random numbers.
        value = self._world.gather_objects(metrics[name])[0]
        sign = 1 if self.args.greater_is_better else -1
        if self._follows_metric:
            self.lr_scheduler.step(value)
        is_best = sign * value > (-math.inf if state.best_metric is None else sign * state.best_metric)
        if is_best:
            state.best_metric = value
            state.best_global_step = state.global_step
        return is_best

    def _measure(self, dataset: Any, prefix: str, needs_logits: bool) -> Any:
        if dataset is None:
            raise DataError("There is nothing to evaluate. Pass an eval_dataset.")
        loader = self.callback_handler.eval_dataloader = self._batches.for_evaluation(dataset)
        started = time.time()
        losses: list[float] = []
        rows = 0
        kept = [trainer_pt_utils.EvalLoopContainer(self.args.eval_do_concat_batches, IGNORED) for _ in range(2)]
        for batch in loader:
            labels = batch.get("labels")
            size = trainer_pt_utils.find_batch_size(batch)
            if labels is not None and (report := self.engine.evaluate(batch)).tokens:
                # As in transformers, a batch's mean counts once for each of its rows.
                losses += [report.loss] * size
            if needs_logits:
                logits = self.engine.predict(batch).float()
                prepare = self.preprocess_logits_for_metrics
                for container, values in zip(
                    kept, (prepare(logits, labels) if prepare else logits, labels), strict=True
                ):
                    if values is not None:
                        container.add(values)
            rows += size
            self._tell("on_prediction_step")
        predictions, labels = (container.get_arrays() for container in kept)
        is_judged = self.compute_metrics is not None and labels is not None
        metrics = self.compute_metrics(transformers.EvalPrediction(predictions, labels)) if is_judged else {}
        metrics = trainer_utils.denumpify_detensorize(metrics) | ({"loss": fmean(losses)} if losses else {})
        metrics = {f"{prefix}_{name.removeprefix(f'{prefix}_')}": value for name, value in metrics.items()}
        metrics |= trainer_utils.speed_metrics(prefix, started, num_samples=rows)
        return trainer_utils.PredictionOutput(predictions, labels, metrics)
