"""Evaluation and prediction. The ranks share out the batches, and transformers' own loop sees all their results."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.trainer_pt_utils import nested_detach

from sennit.batching.agreement import CheckedBatch
from sennit.batching.batch import Batch, count_rows, to_device
from sennit.batching.micro_batches import MicroBatch
from sennit.compat.replacing import replaced
from sennit.compat.transformers.laying_out import LayingOut
from sennit.compat.transformers.rounds import Round, Rounds
from sennit.core.torch_private import tree_map_only
from sennit.losses.base import PassContext, first_output
from sennit.losses.readouts import Readout


class Result(NamedTuple):
    """Of one batch."""

    loss: Tensor | None
    predictions: Any
    labels: Any


class Predictions(Readout):
    """Each output that has a row for each of the batch's rows, after `preprocess_logits_for_metrics`."""

    reads_output = True

    def __init__(self, ignored: Collection[str], labels_of: Callable[[Batch], Any], preprocess: Any) -> None:
        super().__init__()
        self._ignored = {*ignored, "loss"}
        self._labels_of = labels_of
        self._preprocess = preprocess

    def check(self, checked: CheckedBatch) -> None:
        """It needs no labels."""

    def with_targets(self, tokens: Batch, micro_batch: MicroBatch) -> Batch:
        return tokens

    def read(self, output: Any, context: PassContext) -> Any:
        tensors = [first_output(output)]
        if isinstance(output, Mapping):
            kept = (value for key, value in output.items() if key not in self._ignored)
            tensors = [value for value in kept if isinstance(value, Tensor) and value.ndim]
        wholes = tuple(context.whole_rows(tensor).float() for tensor in tensors)
        predictions = wholes[0] if len(wholes) == 1 else wholes
        # Here, so that only what it leaves of the logits has to travel.
        if self._preprocess is not None:
            labels = to_device(self._labels_of(context.micro_batch.inputs), context.device)
            predictions = self._preprocess(predictions, labels)
        return tree_map_only(Tensor, lambda tensor: tensor.cpu().clone(), predictions)


class EvaluatedBatches:
    """Stands for a data loader in transformers' loop. It yields the batches of all ranks, each after it has run."""

    def __init__(self, rounds: Rounds, run: Callable[[Round], list[tuple[Batch, Result]]]) -> None:
        self.dataset = rounds.loader.dataset
        self._rounds = rounds
        self._run = run
        self.result = Result(None, None, None)
        """Of the batch that was yielded last."""
        self._examples = 0

    def __len__(self) -> int:
        return len(self._rounds.loader)

    def __iter__(self) -> Iterator[Batch]:
        for one_round in filter(None, self._rounds):
            for examples, (batch, result) in zip(one_round.examples, self._run(one_round), strict=True):
                self.result = result
                self._examples = examples
                yield batch

    def gather(self, values: Any) -> Any:
        """All is gathered already. But the loop repeats a loss for a full batch, and the last one may be shorter."""
        is_loss = isinstance(values, Tensor) and self.result.loss is not None and values.dtype == torch.float64
        return values[: self._examples] if is_loss else values


class Evaluation(LayingOut):
    """A part of `Trainer`."""

    _evaluated: EvaluatedBatches

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        if ignore_keys is None:
            ignore_keys = getattr(getattr(self.model, "config", None), "keys_to_ignore_at_inference", [])
        readout = None
        if not prediction_loss_only:
            readout = Predictions(ignore_keys or (), self._labels_of, self.preprocess_logits_for_metrics)
        self._evaluated = EvaluatedBatches(Rounds(dataloader, self.engine), partial(self._evaluate_round, readout))
        with (
            replaced(self, preprocess_logits_for_metrics=None, gather_function=self._evaluated.gather),
            replaced(self.accelerator, pad_across_processes=lambda values, **_: values),
        ):
            output = super().evaluation_loop(
                self._evaluated, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        # Rank 0's count, since `compute_metrics` may draw random numbers, and all must agree on the best model.
        return output._replace(metrics=self.engine.rank_state.world.gather_objects(output.metrics)[0])

    def prediction_step(
        self, model: nn.Module, inputs: Batch, prediction_loss_only: bool, ignore_keys: Any = None
    ) -> Result:
        return self._evaluated.result

    def _evaluate_round(self, readout: Predictions | None, one_round: Round) -> list[tuple[Batch, Result]]:
        state = self.engine.rank_state
        # Of a batch, the loop needs only its labels, and its main input if the metrics ask for that.
        main_input = getattr(self.model, "main_input_name", "input_ids")
        needs_input = "inputs" in self.args.include_for_metrics
        mine = {}
        for place, batch in one_round.mine.items():
            shown = {main_input: batch[main_input]} if needs_input else {}
            shown["rows"] = torch.empty(count_rows({main_input: batch[main_input]}) if main_input in batch else 1, 0)
            mine[place] = shown, self._has_loss(batch), self._labels_of(batch) if readout else None
        everyone = state.world.gather_dicts(mine)

        losses: dict[int, float] = {}
        if all(has_loss for _, has_loss, _ in everyone.values()):
            losses = self._losses_of(one_round)
        predictions = {}
        if readout is not None:
            readout.results.clear()
            micro_batches = [MicroBatch(self._for_predicting(batch), place) for place, batch in one_round.mine.items()]
            predictions = state.passes.read(micro_batches, readout)
        results = []
        for place, (shown, _, labels) in sorted(everyone.items()):
            loss = torch.tensor(losses[place], dtype=torch.float64) if losses else None
            results.append((shown, Result(loss, predictions.get(place), labels)))
        return results

    def _has_loss(self, batch: Batch) -> bool:
        if self.label_names:
            return all(batch.get(name) is not None for name in self.label_names)
        return bool(batch.get("return_loss", self.can_return_loss))

    def _labels_of(self, batch: Batch) -> Any:
        if not self._has_loss(batch):
            return None
        labels = nested_detach(tuple(batch[name] for name in self.label_names))
        return labels[0] if len(labels) == 1 else labels

    def _for_predicting(self, batch: Batch) -> Batch:
        return batch

    def _losses_of(self, one_round: Round) -> dict[int, float]:
        """A collective. Each batch's loss, by its place."""
        raise NotImplementedError
