"""TRL's SFTTrainer."""

from collections.abc import Mapping
from typing import Any

import trl
from torch import nn
from trl.trainer import sft_trainer

from sennit.batching.batch import Batch
from sennit.batching.micro_batches import MicroBatch
from sennit.compat.transformers.losses import NextTokenLoss, TrainerLoss
from sennit.compat.trl.common import HONOURED_BY_BOTH, TrlTrainer

HONOURED_BY_SFT = frozenset(
    """
    chat_template_path dataset_text_field dataset_kwargs eos_token shuffle_dataset packing packing_strategy eval_packing
    completion_only_loss assistant_only_loss loss_type
    """.split()  # noqa: SIM905
)


class SFTTrainer(TrlTrainer, trl.SFTTrainer):
    trl_module = sft_trainer
    known_fields = HONOURED_BY_BOTH | HONOURED_BY_SFT

    def _choose_loss(self, model: nn.Module) -> tuple[TrainerLoss, dict[str, Any]]:
        is_dft = self.args.loss_type == "dft"
        if self.compute_loss_func is not None or (self.label_smoother is not None and not is_dft):
            return super()._choose_loss(model)
        return self._with_balance(NextTokenLoss(model, is_dft), model)

    def _micro_batches(
        self, batches: dict[int, Batch], num_items: Mapping[int, int | None], count: int
    ) -> list[MicroBatch]:
        """In evaluation, TRL gives a loss no count."""
        return super()._micro_batches(batches, num_items if self.model.training else dict.fromkeys(num_items), count)

    def _has_loss(self, batch: Batch) -> bool:
        return True

    def _labels_of(self, batch: Batch) -> Any:
        return batch.get("labels")
