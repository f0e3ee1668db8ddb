"""TRL's DPOTrainer.

The engine gives each token's log-probability, with no whole logits, and TRL's own code makes the loss from those. The
reference is a second, frozen engine, the model without its adapter, or numbers that were computed before training.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import trl
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers.trainer_utils import has_length
from trl.trainer import dpo_trainer

from sennit.batching.batch import IGNORED, Batch, to_device
from sennit.batching.micro_batches import MicroBatch
from sennit.compat.replacing import replaced
from sennit.compat.transformers.losses import TrainerLoss
from sennit.compat.transformers.rounds import Rounds
from sennit.compat.trl.common import HONOURED_BY_BOTH, TrlTrainer
from sennit.core.world import HOST
from sennit.engine import parallelize
from sennit.engine.engine import Engine
from sennit.errors import OptionError
from sennit.losses.base import Loss, LossSums, PassContext
from sennit.losses.per_token import label_log_probs
from sennit.losses.readouts import LogProbs
from sennit.model.lora.layers import without_updates
from sennit.model.structure import find_experts

HONOURED_BY_DPO = frozenset(
    """
    disable_dropout precompute_ref_log_probs precompute_ref_batch_size loss_type loss_weights ld_alpha f_divergence_type
    f_alpha_divergence_coef label_smoothing beta discopop_tau
    """.split()  # noqa: SIM905
)
HARMLESS_IN_DPO = frozenset({"ref_model_mixup_alpha", "ref_model_sync_steps"})
"""Only `sync_ref_model` reads them, and that is refused."""
PRECOMPUTED = ("ref_chosen_logps", "ref_rejected_logps")
NEED_WHOLE_LOGITS = ("entropy", "logits/chosen", "logits/rejected", "mean_token_accuracy", "num_tokens")
"""The metrics that TRL's code cannot give from log-probabilities alone."""
IN_THE_SAME_LAYOUT = ("tp", "pp", "cp", "zero", "precision", "order", "kernels", "schedule", "cut", "share_prefixes")


class _IdleModel(nn.Module):
    """TRL's loss code turns the checkpointing of `self.model` off, while it calls the reference."""

    is_activation_checkpointing = False
    is_gradient_checkpointing = False
    activation_checkpointing_disable = activation_checkpointing_enable = None
    gradient_checkpointing_disable = gradient_checkpointing_enable = None


class _OneBatch:
    """What TRL's loss code finds as `self`: the trainer's settings, one process, and models that have run already."""

    aux_loss_enabled = False
    _total_train_tokens = 0
    accelerator = SimpleNamespace(gather=lambda x: x, gather_for_metrics=lambda x: x, autocast=nullcontext, device=None)
    model = _IdleModel().eval()

    def __init__(self, trainer: Any, device: torch.device, reference: Tensor | None) -> None:
        self._trainer = trainer
        self.accelerator = SimpleNamespace(**vars(self.accelerator) | {"device": device})
        self.precompute_ref_logps = reference is None
        self.ref_model = _has_run(reference)
        self._metrics: dict[str, dict[str, list[float]]] = {"eval": defaultdict(list)}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


def _has_run(log_probs: Tensor | None) -> Callable[..., Any]:
    """In place of a model with TRL's fused head, whose entry t is for the token after t."""

    def output(**_: Any) -> Any:
        assert log_probs is not None
        zeros = torch.zeros_like(log_probs[:, 1:])
        return SimpleNamespace(log_probs=log_probs[:, 1:], entropy=zeros, mean_logits=zeros, is_top1=zeros.bool())

    return output


class TrlPreferenceLoss(TrainerLoss):
    reports_sums = True
    takes_trees = True

    def __init__(self, model: nn.Module, trainer: Any) -> None:
        super().__init__(model)
        self._trainer = trainer
        self.collated: dict[int, Batch] = {}
        """By the micro-batch's number: the batch as TRL's collator made it."""
        self.reference: dict[int, Tensor] = {}
        """Likewise its reference's log-probabilities, unless the batch has their sums."""

    def with_targets(self, tokens: Batch, micro_batch: MicroBatch) -> Batch:
        return Loss.with_targets(self, tokens, micro_batch)

    def __call__(self, output: Any, context: PassContext) -> LossSums:
        log_probs = label_log_probs(output, context)
        if context.micro_batch.is_filler:
            return LossSums(log_probs.sum() * 0)
        number = context.micro_batch.number
        batch, reference = to_device((self.collated[number], self.reference.get(number)), context.device)
        trainer = _OneBatch(self._trainer, context.device, reference)
        loss = trl.DPOTrainer._compute_loss(trainer, _has_run(log_probs), batch, False)
        metrics = trainer._metrics["eval"]
        return LossSums(loss, {name: values[0] for name, values in metrics.items() if name not in NEED_WHOLE_LOGITS})


class DPOTrainer(TrlTrainer, trl.DPOTrainer):
    precompute_ref_logps: bool
    trl_module = dpo_trainer
    known_fields = HONOURED_BY_BOTH | HONOURED_BY_DPO | HARMLESS_IN_DPO

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        self._reference: Engine | None = None
        # TRL would hash every weight, to cache the reference's numbers on disk.
        with replaced(dpo_trainer, hash_module=lambda _: None):
            super().__init__(*arguments, **keywords)
        if self._takes_reference_from_start() and not self.precompute_ref_logps:
            self.precompute_ref_logps = True
            self.train_dataset: Any = self._precompute_ref_logps(self.train_dataset, "train", 0)
            self.eval_dataset: Any = self._precompute_each(self.eval_dataset)

    def _precompute_each(self, datasets: Any) -> Any:
        if isinstance(datasets, dict):
            return {name: self._precompute_each(each) for name, each in datasets.items()}
        return None if datasets is None else self._precompute_ref_logps(datasets, "eval", 0)

    def _takes_reference_from_start(self) -> bool:
        """Whether the model without its adapter is not the one that training starts from."""
        if self.ref_model is not None or not hasattr(self.model, "peft_config"):
            return False
        trained = (name for name, parameter in self.model.named_parameters() if parameter.requires_grad)
        return "ref" in self.model.peft_config or not all(".lora_" in name for name in trained)

    def _lay_out(self) -> Engine:
        self._is_reference_the_base = hasattr(self.model, "peft_config") and not self._takes_reference_from_start()
        if "ref" in getattr(self.model, "peft_config", ()):
            # TRL has made a frozen copy of an adapter that was trained before. Its numbers are kept in its place.
            self.model.delete_adapter("ref")
        engine = super()._lay_out()
        if self.ref_model is not None:
            given = self._usual_options() | self._options
            options = {name: given[name] for name in IN_THE_SAME_LAYOUT if name in given}
            options["ep"] = given.get("ep", 1) if find_experts(self.ref_model) else 1
            options["offload"] = ["weights"] if "weights" in given.get("offload", ()) else []
            self._reference = parallelize(self.ref_model, None, balance="none", **options)
        return engine

    def _choose_loss(self, model: nn.Module) -> tuple[TrainerLoss, dict[str, Any]]:
        self._preference = TrlPreferenceLoss(model, self)
        return self._with_balance(self._preference, model)

    def _micro_batches(
        self, batches: dict[int, Batch], num_items: Mapping[int, int | None], count: int
    ) -> list[MicroBatch]:
        self._preference.collated = batches
        micro_batches = super()._micro_batches({n: _with_labels(each) for n, each in batches.items()}, num_items, count)
        self._preference.reference = {} if self.precompute_ref_logps else self._reference_log_probs(micro_batches)
        return micro_batches

    def _reference_log_probs(self, micro_batches: list[MicroBatch], everywhere: bool = False) -> dict[int, Tensor]:
        engine = self.engine
        if self._reference is not None:
            return self._reference.rank_state.passes.read(micro_batches, LogProbs(), everywhere)
        if self._is_reference_the_base:
            with without_updates(engine.model):
                return engine.rank_state.passes.read(micro_batches, LogProbs(), everywhere)
        if engine.steps:
            raise OptionError(
                "The reference is the model that training started from, and that is gone. Give this data as "
                "eval_dataset when you make the trainer, or pass a ref_model."
            )
        return engine.rank_state.passes.read(micro_batches, LogProbs(), everywhere)

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        if not has_length(dataset):
            raise OptionError(
                "The reference's log-probabilities have to be computed before training, and a stream has no end. "
                "Pass a ref_model, and leave out precompute_ref_log_probs."
            )
        size = batch_size or self.args.per_device_eval_batch_size
        loader = DataLoader(dataset, size, collate_fn=self.data_collator)
        sums: list[tuple[Tensor, Tensor]] = []
        for one_round in filter(None, Rounds(loader, self.engine)):
            micro_batches = [MicroBatch(_with_labels(batch), place) for place, batch in one_round.mine.items()]
            mine = {}
            for place, log_probs in self._reference_log_probs(micro_batches).items():
                trainer = _OneBatch(self, HOST, log_probs)
                mine[place] = trl.DPOTrainer.compute_ref_log_probs(trainer, trainer.ref_model, one_round.mine[place])
            sums += [pair for _, pair in sorted(self.engine.rank_state.world.gather_dicts(mine).items())]
        for column, parts in zip(PRECOMPUTED, zip(*sums, strict=True), strict=True):
            dataset = dataset.add_column(column, torch.cat(parts).tolist())
        return dataset

    def _has_loss(self, batch: Batch) -> bool:
        return True

    def _labels_of(self, batch: Batch) -> Any:
        return batch["input_ids"]

    def _for_predicting(self, batch: Batch) -> Batch:
        return _with_labels(batch)


def _with_labels(batch: Batch) -> Batch:
    """For the engine. The reference's sums have one entry for each pair, and not for each row, so they stay behind."""
    labels = batch["input_ids"].masked_fill(batch["completion_mask"] == 0, IGNORED)
    return {key: value for key, value in batch.items() if key not in (*PRECOMPUTED, "completion_mask")} | {
        "labels": labels
    }
