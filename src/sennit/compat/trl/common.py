"""What the trainers of TRL share: opening a model by its name, the balance term, and the logged metrics."""

from typing import Any

import torch
from torch import nn

from sennit.compat.replacing import replaced
from sennit.compat.transformers.losses import TrainerLoss
from sennit.compat.transformers.trainer import Trainer
from sennit.engine.report import Report
from sennit.errors import OptionError
from sennit.files.opening import open_model
from sennit.model import traits
from sennit.model.structure import find_experts

HONOURED_BY_BOTH = frozenset(
    """
    model_init_kwargs trust_remote_code router_aux_loss_coef dataset_num_proc max_length truncation_mode padding_free
    pad_to_multiple_of pad_token activation_offloading
    """.split()  # noqa: SIM905
)
FOR_LOADING_WHOLE = ("device_map", "low_cpu_mem_usage")


class TrlTrainer(Trainer):
    trl_module: Any
    """Where the trainer of TRL is defined."""
    _is_bf16_by_name = False

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        # TRL would read a named model whole, and patch in a fused head of its own.
        with replaced(self.trl_module, create_model_from_path=self._open, add_fused_lm_head=lambda *_, **__: None):
            super().__init__(*arguments, **keywords)

    def _open(self, name: str, **keywords: Any) -> Any:
        if keywords.pop("quantization_config", None) is not None:
            raise OptionError(
                "Sennit's trainers cannot honour quantization_config. Leave it out, and pass quantize='nf4' or "
                "'int8', which quantizes the frozen experts."
            )
        self._is_bf16_by_name |= keywords.get("dtype") in (torch.bfloat16, "bfloat16")
        return open_model(name, **{key: value for key, value in keywords.items() if key not in FOR_LOADING_WHOLE})

    def _usual_options(self) -> dict[str, Any]:
        options = super()._usual_options()
        if self._is_bf16_by_name and options["precision"] == "fp32":
            options["precision"] = "bf16"
        if self.args.activation_offloading:
            options["offload"] = ["activations"]
        return options

    def _with_balance(self, loss: TrainerLoss, model: nn.Module) -> tuple[TrainerLoss, dict[str, Any]]:
        """TRL adds Mixtral's balance term wherever the config has a weight for it."""
        if "balance" in self._options:
            loss.always_balances = self._options["balance"] == "model"
            return loss, {}
        if self.aux_loss_enabled:
            traits.require_router_logits(model, "The balance loss that TRL adds unless router_aux_loss_coef is 0")
        if not (self.aux_loss_enabled and find_experts(model) and traits.find_routers(model)):
            return loss, {"balance": "none"}
        loss.always_balances = True
        return loss, {"balance_weight": self.router_aux_loss_coef}

    def _has_loss_of_its_own(self) -> bool:
        return True

    def _note_metrics(self, mode: str, report: Report, batches: int, scale: float) -> None:
        """TRL logs each list's mean."""
        metrics = self._metrics[mode]
        if mode == "train":
            self._total_train_tokens += sum(s.unpadded if s.has_mask else s.tokens for s in self._sizes.values())
        metrics["num_tokens"] = [self._total_train_tokens]
        if self.engine.rank_state.has_balance_term:
            metrics["aux_loss"] += [report.aux_loss * scale] * batches
        for name, total in report.sums.items():
            metrics[name] += [total / batches] * batches
