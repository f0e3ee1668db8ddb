"""Shares out one process's batches over the ranks.

A round is as many of the collator's batches as there are ranks, which is what one forward of a DDP run covers. The
data ranks take them in turn. So a step has the same rows in every layout, and each batch reaches the model just as the
collator made it.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from transformers.trainer_pt_utils import find_batch_size

from sennit.batching.batch import Batch
from sennit.engine.engine import Engine
from sennit.errors import DataError, OptionError

LOADER_SETTINGS = ("collate_fn", "num_workers", "pin_memory", "prefetch_factor", "multiprocessing_context")
FOR_FLASH_ATTENTION = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


class Round(NamedTuple):
    mine: dict[int, Batch]
    """This data rank's batches, by their place in the round."""
    examples: list[int]
    """How many of the data set's examples each of the round's batches has."""


class Rounds(IterableDataset[Round | None]):
    def __init__(self, loader: Any, engine: Engine) -> None:
        if isinstance(getattr(loader.batch_sampler, "sampler", None), DistributedSampler):
            raise OptionError(
                "The data loader has a DistributedSampler, and Sennit's Trainer shares out the batches itself. "
                "Give it the sampler of one process."
            )
        self.loader = loader
        self.skipped = 0
        """For a resumed epoch. The loop throws so many rounds away, so they are not read."""
        self._engine = engine
        self._size = engine.layout.ranks

    def as_loader(self) -> DataLoader[Any]:
        """With a generator of its own, so that it draws nothing from the one that a sampler may use."""
        return DataLoader(self, batch_size=None, collate_fn=lambda each: each, generator=torch.Generator())

    def __len__(self) -> int:
        return math.ceil(len(self.loader) / self._size)

    def __iter__(self) -> Iterator[Round | None]:
        # Some samplers draw from the global generator, and every rank must come to the same order.
        torch.set_rng_state(self._engine.rank_state.world.control.broadcast(torch.get_rng_state()))
        yield from [None] * self.skipped
        is_indexed = self.loader.batch_sampler is not None and not isinstance(self.loader.dataset, IterableDataset)
        yield from self._by_index() if is_indexed else self._from_stream()

    def _by_index(self) -> Iterator[Round]:
        """A rank reads and collates only its own batches."""
        order = _Order(self.loader.batch_sampler, self.skipped * self._size, self._is_mine)
        settings = {name: getattr(self.loader, name) for name in LOADER_SETTINGS}
        own_loader = DataLoader(
            self.loader.dataset, batch_sampler=order, worker_init_fn=self.loader.worker_init_fn, **settings
        )
        batches = iter(own_loader)
        for start in range(0, len(order.batches), self._size):
            examples = list(map(len, order.batches[start : start + self._size]))
            places = filter(self._is_mine, range(len(examples)))
            yield Round({place: _for_engine(next(batches)) for place in places}, examples)

    def _from_stream(self) -> Iterator[Round]:
        """Every rank reads the whole stream, since only that gives one process's order."""
        batches = itertools.islice(self.loader, self.skipped * self._size, None)
        while some := list(itertools.islice(batches, self._size)):
            mine = {place: _for_engine(batch) for place, batch in enumerate(some) if self._is_mine(place)}
            yield Round(mine, [find_batch_size(batch) or 1 for batch in some])

    def _is_mine(self, place: int) -> bool:
        return place % self._engine.data_ranks == self._engine.data_rank


class _Order:
    """A batch sampler with this rank's batches. The order is drawn at its first use, as a sampler's is."""

    def __init__(self, sampler: Iterable[list[int]], skipped: int, is_mine: Callable[[int], bool]) -> None:
        self._sampler = sampler
        self._skipped = skipped
        self._is_mine = is_mine

    @cached_property
    def batches(self) -> list[list[int]]:
        return list(self._sampler)[self._skipped :]

    def __iter__(self) -> Iterator[list[int]]:
        for place, indices in enumerate(self.batches):
            if self._is_mine(place):
                yield indices


def _for_engine(batch: Any) -> Batch:
    if not isinstance(batch, Mapping):
        raise DataError(f"The collator gives a {type(batch).__name__}. It must give a dict of tensors.")
    if "position_ids" in batch and "attention_mask" not in batch:
        # The engine finds a packed row's documents from their positions.
        return {key: value for key, value in batch.items() if key not in FOR_FLASH_ATTENTION}
    return dict(batch)
