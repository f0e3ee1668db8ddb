"""transformers' Trainer, put together from the parts in this folder, with the checks that a script meets first."""

import os
from collections.abc import Collection
from typing import Any, NoReturn

import torch
import transformers
from torch import nn

from sennit.compat.replacing import replaced
from sennit.compat.transformers.accelerator import EngineAccelerator, EngineOptimizer
from sennit.compat.transformers.arguments import refuse_unsupported, replacement_optimizer, settle
from sennit.compat.transformers.callbacks import CallbackGuard, SaveOnSigterm
from sennit.compat.transformers.checkpoints import Checkpoints, newest_checkpoint
from sennit.compat.transformers.evaluation import Evaluation
from sennit.compat.transformers.laying_out import ENGINE_KEYWORDS
from sennit.compat.transformers.rounds import Rounds
from sennit.compat.transformers.steps import Steps
from sennit.core.world import World
from sennit.errors import OptionError

MAY_BE_OVERRIDDEN = frozenset(
    """
    train evaluate predict log save_model log_metrics save_metrics save_state metrics_format is_world_process_zero
    is_local_process_zero create_optimizer create_scheduler create_optimizer_and_scheduler get_optimizer_cls_and_kwargs
    get_decay_parameter_names get_train_dataloader get_eval_dataloader get_test_dataloader _get_train_sampler
    _get_eval_sampler _set_signature_columns_if_needed _remove_unused_columns _prepare_dataset _save_checkpoint
    _maybe_log_save_evaluate create_model_card
    """.split()  # noqa: SIM905
)
"""The methods that still run here, and that do not call the model."""
TURN_CHECKPOINTING_ON = ("activation_checkpointing_enable", "gradient_checkpointing_enable")


class Trainer(Steps, Checkpoints, Evaluation):
    """Takes the arguments of `transformers.Trainer`, and then any keywords of `parallelize`, such as `ep=8`."""

    known_fields: Collection[str] = ()
    """Those of a subclass's config, beside the fields of `TrainingArguments`."""

    def __init_subclass__(cls) -> None:
        libraries = [kind for kind in cls.__mro__ if kind.__module__.startswith(("sennit.", "transformers.", "trl."))]
        for kind in cls.__mro__[:-1]:
            for name, value in vars(kind).items() if kind not in libraries else ():
                overrides = (
                    callable(value) and not name.startswith("__") and any(name in vars(each) for each in libraries)
                )
                if overrides and name not in MAY_BE_OVERRIDDEN:
                    raise OptionError(
                        f"{kind.__name__} overrides {name}, which Sennit's Trainer cannot honour. Pass "
                        "compute_loss_func= for a loss of your own, optimizers= for an optimizer, or use a callback."
                    )

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._options = {name: keywords.pop(name) for name in ENGINE_KEYWORDS & keywords.keys()}
        self._aux_losses = []
        for given in (*arguments, *keywords.values()):
            if isinstance(given, transformers.TrainingArguments):
                self._check_arguments(given)
        super().__init__(*arguments, **keywords)
        if self.is_model_parallel:
            raise OptionError("The model's device_map has spread it over devices. Leave it out, and pass a layout.")
        self._guard = CallbackGuard(
            self.callback_handler.call_event, lambda: self._engine.rank_state if self._engine else None
        )
        self.callback_handler.call_event = self._guard
        for place, callback in enumerate(self.callback_handler.callbacks):
            if type(callback).__name__ == "JITCheckpointCallback":
                self.callback_handler.callbacks[place] = SaveOnSigterm(callback)

    def _check_arguments(self, args: Any) -> None:
        refuse_unsupported(args, self.known_fields)
        settle(args)

    def create_accelerator_and_postprocess(self) -> None:
        self._check_arguments(self.args)
        super().create_accelerator_and_postprocess()
        self.accelerator: Any = EngineAccelerator(self.accelerator, self)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """The engine takes only this rank's part there."""

    @staticmethod
    def get_optimizer_cls_and_kwargs(args: Any, model: nn.Module | None = None) -> tuple[Any, Any]:
        return replacement_optimizer(args) or transformers.Trainer.get_optimizer_cls_and_kwargs(args, model)

    def hyperparameter_search(self, *_: Any, **__: Any) -> NoReturn:
        raise OptionError("Sennit's Trainer has no hyperparameter_search. Make a Trainer for each trial.")

    def train(self, resume_from_checkpoint: Any = None, trial: Any = None, ignore_keys_for_eval: Any = None) -> Any:
        self._check_arguments(self.args)
        if resume_from_checkpoint is True:
            with World.join().together():
                resume_from_checkpoint = newest_checkpoint(self.args.output_dir)
        elif resume_from_checkpoint:
            resume_from_checkpoint = os.fspath(resume_from_checkpoint)
        # The engine has its own activation checkpointing.
        switches = {name: lambda **_: None for name in TURN_CHECKPOINTING_ON if hasattr(self.model, name)}
        with replaced(self.model, **switches):
            return super().train(resume_from_checkpoint, trial, ignore_keys_for_eval)

    def _get_train_sampler(self, *arguments: Any, **keywords: Any) -> Any:
        """`group_by_length` sorts runs of rows whose length follows from the number of batches in a step."""
        batches = self.args.gradient_accumulation_steps * self.args.world_size
        with replaced(self.args, gradient_accumulation_steps=batches):
            return super()._get_train_sampler(*arguments, **keywords)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        return super().set_initial_training_values(args, Rounds(dataloader, self.engine).as_loader())

    def num_examples(self, dataloader: Any) -> int:
        dataset = getattr(dataloader, "dataset", None)
        return super().num_examples(dataset.loader if isinstance(dataset, Rounds) else dataloader)

    def _prepare_for_training(self, max_steps: int, dataloader: Any, checkpoint: str | None) -> tuple[Any, Any]:
        engine = self.engine
        if not isinstance(self.optimizer, EngineOptimizer):
            raise OptionError(
                "The optimizer has been replaced since the model was laid out, or nothing in the model trains. "
                "For a fresh optimizer, make a new Trainer with a newly loaded model."
            )
        engine.rank_state.check_parameters()
        engine.rank_state.discard_gradients()
        model, dataloader = super()._prepare_for_training(max_steps, dataloader, checkpoint)
        return model, Rounds(dataloader, engine).as_loader()

    def _run_epoch(self, **loop: Any) -> None:
        rounds = loop["train_dataloader"].dataset
        if hasattr(rounds.loader, "set_epoch"):
            rounds.loader.set_epoch(loop["epoch"])
        is_resumed = loop["resume_from_checkpoint"] is not None and loop["epoch"] == loop["epochs_trained"]
        rounds.skipped = loop["steps_trained_in_current_epoch"] if is_resumed else 0
        super()._run_epoch(**loop)

    def _maybe_log_save_evaluate(self, *arguments: Any, **keywords: Any) -> None:
        with replaced(self._guard, is_logging_together=True):
            super()._maybe_log_save_evaluate(*arguments, **keywords)
