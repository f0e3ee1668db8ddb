"""Turns the Trainer's model, optimizer and arguments into an engine."""

from dataclasses import fields
from functools import partial
from typing import Any

import torch
import transformers
from torch import nn
from transformers.trainer_utils import align_special_tokens

from sennit.compat.transformers.accelerator import EngineOptimizer
from sennit.compat.transformers.arguments import engine_options
from sennit.compat.transformers.losses import FunctionLoss, ModelLoss, NextTokenLoss, TrainerLoss
from sennit.engine import parallelize
from sennit.engine.engine import Engine
from sennit.engine.rank_state import RankState
from sennit.errors import ModelError, OptionError
from sennit.model import traits
from sennit.model.structure import find_blocks
from sennit.options import Options

LOSS_KEYWORDS = ("loss_fn", "token_loss_fn", "teacher", "count_fn", "micro_batch")
"""With any of these the objective is the engine's: a summed loss over the count of all the step's batches."""
ENGINE_KEYWORDS = {*LOSS_KEYWORDS, "tp_plan", "example", *(each.name for each in fields(Options))}


class LayingOut(transformers.Trainer):
    """A part of `Trainer`."""

    _options: dict[str, Any]
    """The keywords of `parallelize` that the script has given."""
    _engine: Engine | None = None
    _laid_out: Any = None

    @property
    def engine(self) -> Engine:
        """It is made at its first use, which is a collective. Until then a script may freeze or change the model."""
        if self._engine is None or self._laid_out is not self.model:
            # The data's order may come from the global generator, so nothing else may draw from it.
            with torch.random.fork_rng(devices=[]):
                self._engine = self._lay_out()
            self._laid_out = self.model
        return self._engine

    def _lay_out(self) -> Engine:
        model = self.model
        stock = model.get_base_model() if hasattr(model, "peft_config") else model
        is_tokenizer = isinstance(
            self.processing_class, transformers.PreTrainedTokenizerBase | transformers.ProcessorMixin
        )
        if is_tokenizer and hasattr(model, "config"):
            align_special_tokens(model, self.processing_class)
        # The loop would count them in each step, and by then this rank has only some.
        self._flops_per_token = (
            6 * model.num_parameters(exclude_embeddings=True) if hasattr(model, "num_parameters") else 0
        )
        options = self._usual_options()
        options["recompute"] &= bool(find_blocks(stock))
        self._loss: TrainerLoss | None = None
        if self._options.keys().isdisjoint(LOSS_KEYWORDS):
            self._loss, balance = self._choose_loss(stock)
            options |= {"loss_fn": self._loss, "count_fn": lambda _: 1, **balance}
        elif self._has_loss_of_its_own():
            given = " and ".join(name for name in LOSS_KEYWORDS if name in self._options)
            raise OptionError(f"{given} cannot go with this Trainer's own loss. Leave out one of the two.")
        trains = any(parameter.requires_grad for parameter in model.parameters())
        optimizer = self.create_optimizer() and self.optimizer if trains else None
        engine = parallelize(model, optimizer, **options | self._options)
        if optimizer is not None:
            self.optimizer: Any = EngineOptimizer(optimizer, engine)
        if engine.layout.ranks > 1 or options.get("offload") or self._options.get("offload"):
            engine.model.register_forward_pre_hook(partial(_refuse_call_by_script, engine.rank_state), prepend=True)
        return engine

    def _usual_options(self) -> dict[str, Any]:
        return engine_options(self.args, self.model)

    def _has_loss_of_its_own(self) -> bool:
        return self.compute_loss_func is not None or self.label_smoother is not None

    def _choose_loss(self, model: nn.Module) -> tuple[TrainerLoss, dict[str, Any]]:
        """The loss, and the options for its balance term."""
        function = self.compute_loss_func
        if function is None and self.label_smoother is not None:
            function = partial(self.label_smoother, shift_labels=bool(traits.predicts_next_token(model)))
        if function is not None:
            # A model adds its balance term only to its own loss.
            return FunctionLoss(model, function, self._options.get("pp", 1)), {"balance": "none"}
        if self._options.get("cp", 1) > 1:
            return NextTokenLoss(model), {}
        return ModelLoss(model, self.model_accepts_loss_kwargs), {}


def _refuse_call_by_script(state: RankState, *_: Any) -> None:
    if not state.is_in_pass:
        raise ModelError(
            "This rank has only a part of the model, which cannot be called by itself. On every rank, use "
            "trainer.predict or trainer.engine.generate. Or call trainer.save_model, and load that export."
        )
