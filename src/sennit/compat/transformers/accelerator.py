"""What transformers' loop finds in place of accelerate's objects.

The loop believes that it has one process's model and data loader. The real `Accelerator` stays behind these, for
scripts that ask it for the rank or for a barrier.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch
from accelerate.data_loader import prepare_data_loader
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from torch.utils.data import DataLoader

from sennit.compat.transformers.callbacks import ABOUT_GRADIENTS
from sennit.engine.engine import Engine
from sennit.errors import OptionError

if TYPE_CHECKING:
    from sennit.compat.transformers.trainer import Trainer


class EngineOptimizer(AcceleratedOptimizer):
    """Its step is the engine's update, which also clips."""

    def __init__(self, optimizer: torch.optim.Optimizer, engine: Engine) -> None:
        super().__init__(optimizer, device_placement=False)
        self._engine = engine
        self.was_skipped = False
        self.grad_norm = torch.zeros((), dtype=torch.float64)
        """The loop asks for the norm before the step, and reads it after. So the step fills this tensor in."""

    def step(self, closure: None = None) -> None:
        report = self._engine.update()
        self.was_skipped = report.skipped
        self.grad_norm.fill_(report.grad_norm or 0.0)

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        if self._engine.rank_state.has_gradients:
            raise OptionError(f"optimizer.zero_grad() cannot reach the gradients. {ABOUT_GRADIENTS}")


class EngineAccelerator:
    scaler = None
    _models = (None,)
    """The loop prepares a model for evaluation if it finds none here."""

    def __init__(self, real: Any, trainer: "Trainer") -> None:
        self._real = real
        self._trainer = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_real"), name)

    def prepare(self, *objects: Any) -> Any:
        prepared = tuple(map(self._prepare_one, objects))
        return prepared if len(prepared) > 1 else prepared[0]

    def _prepare_one(self, given: Any) -> Any:
        """The engine has laid the model and the optimizer out. A data loader gets one process's order."""
        return self.prepare_data_loader(given) if isinstance(given, DataLoader) else given

    def prepare_data_loader(self, loader: DataLoader[Any], **_: Any) -> Any:
        config = self._real.dataloader_config
        return prepare_data_loader(
            loader,
            num_processes=1,
            process_index=0,
            dispatch_batches=False,
            use_seedable_sampler=config.use_seedable_sampler,
            data_seed=config.data_seed,
        )

    def prepare_model(self, model: nn.Module, **_: Any) -> nn.Module:
        return model

    def no_sync(self, model: nn.Module) -> AbstractContextManager[None]:
        return nullcontext()

    @property
    def optimizer_step_was_skipped(self) -> bool:
        return bool(self._trainer.optimizer.was_skipped)
