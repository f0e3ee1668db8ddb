"""Data sets as the engine's batches. A step has `per_device_train_batch_size` rows for each rank and accumulation."""

import inspect
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import RemoveColumnsCollator, has_length

from sennit.engine import Engine
from sennit.errors import DataError

IGNORED = -100
LOADER_SETTINGS = ("num_workers", "prefetch_factor", "multiprocessing_context")


class Batches:
    def __init__(self, args: Any, model: Any, collator: Any, engine: Engine) -> None:
        self._args = args
        self._engine = engine
        self._collator = collator
        self.in_a_step = args.gradient_accumulation_steps * engine.layout.ranks
        """How many of the collator's batches make a step."""
        if args.remove_unused_columns:
            stock = model.get_base_model() if hasattr(model, "get_base_model") else model
            columns = [*inspect.signature(stock.forward).parameters, "label", "label_ids", *(args.label_names or ())]
            self._collator = RemoveColumnsCollator(collator, columns)

    def steps_in_epoch(self, dataset: Any) -> int | None:
        if not has_length(dataset):
            return None
        return math.ceil(len(self._in_device_batches(range(len(dataset)))) / self.in_a_step)

    def for_training(self, dataset: Any, epoch: int, skipped: int) -> Iterator[dict[str, Any]]:
        """This rank's own rows of each step of the epoch, after the `skipped` first."""
        own = slice(self._engine.data_rank, None, self._engine.data_ranks)
        if hasattr(dataset, "set_epoch"):
            dataset.set_epoch(epoch)
        if isinstance(dataset, IterableDataset):
            whole = self._loader(dataset, batch_size=self._args.per_device_train_batch_size)
            yield from (_joined(step[own]) for step in islice(_in_groups(whole, self.in_a_step), skipped, None))
            return
        steps = _in_groups(self._in_device_batches(self._order(dataset, epoch)), self.in_a_step)
        mine = [step[own] for step in islice(steps, skipped, None)]
        collated = iter(self._loader(dataset, batch_sampler=list(chain(*mine))))
        yield from (_joined(list(islice(collated, len(step)))) for step in mine)

    def for_evaluation(self, dataset: Any) -> DataLoader[Any]:
        """Whole batches, the same on every rank."""
        return self._loader(dataset, batch_size=self._args.per_device_eval_batch_size * self._engine.layout.ranks)

    def _in_device_batches(self, order: Any) -> BatchSampler:
        return BatchSampler(order, self._args.per_device_train_batch_size, self._args.dataloader_drop_last)

    def _order(self, dataset: Any, epoch: int) -> Any:
        args = self._args
        generator = torch.Generator().manual_seed((args.seed if args.data_seed is None else args.data_seed) + epoch)
        if args.train_sampling_strategy == "group_by_length":
            has_lengths = args.length_column_name in (getattr(dataset, "column_names", None) or ())
            lengths = list(dataset[args.length_column_name]) if has_lengths else None
            rows = args.per_device_train_batch_size * args.gradient_accumulation_steps
            return LengthGroupedSampler(rows, dataset, lengths, generator=generator)
        is_random = args.train_sampling_strategy == "random"
        return RandomSampler(dataset, generator=generator) if is_random else range(len(dataset))

    def _loader(self, dataset: Any, **batching: Any) -> DataLoader[Any]:
        settings: Any = {name: getattr(self._args, f"dataloader_{name}", None) for name in LOADER_SETTINGS}
        # As in transformers, a stream keeps its last batch.
        if "batch_size" in batching and not isinstance(dataset, IterableDataset):
            settings["drop_last"] = self._args.dataloader_drop_last
        return DataLoader(dataset, collate_fn=self._collator, **batching | settings)


def _in_groups(items: Any, size: int) -> Iterator[list[Any]]:
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group


def _joined(batches: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """One batch of several, each padded on the right to the longest. The engine leaves that padding out again."""
    if len(batches) <= 1:
        return dict(*batches)
    parts = [dict(batch) for batch in batches]
    if (
        "attention_mask" not in parts[0]
        and len({part["input_ids"].shape[1:] for part in parts if "input_ids" in part}) > 1
    ):
        for part in parts:
            part["real_tokens"] = torch.ones_like(part["input_ids"])
    whole = {}
    for key in parts[0]:
        values = [part.get(key) for part in parts]
        if not all(isinstance(value, torch.Tensor) and value.ndim for value in values):
            raise DataError(f"The collator's {key!r} has no rows, so a step's batches cannot be joined. Leave it out.")
        whole[key] = torch.cat(_padded(values, IGNORED if "labels" in key else 0))
    return whole


def _padded(tensors: list[Any], value: int) -> list[torch.Tensor]:
    widest = [max(sizes) for sizes in zip(*(each.shape[1:] for each in tensors), strict=True)]
    missing = ([(0, most - size) for most, size in zip(widest, each.shape[1:], strict=True)] for each in tensors)
    return [F.pad(each, list(chain(*pads[::-1])), value=value) for each, pads in zip(tensors, missing, strict=True)]
