"""Where a run's batches come from."""

from collections.abc import Iterator
from typing import Protocol

from sennit.data.mix import Batch, Mix
from sennit.train.folder import RunFolder
from sennit.train.resume import Position


class BatchSource(Protocol):
    """Its whole state is `Position.place`, which a checkpoint keeps. So a run resumes exactly, in any layout."""

    def batch_at(self, position: Position) -> tuple[Batch, int]:
        """The next step's batch, the same on every rank, and the place after it."""

    def held_out(self) -> Iterator[Batch]:
        """What the held-out loss is measured on."""

    def store(self, folder: RunFolder) -> None:
        """Rank 0 calls it after the first step, for anything that a resume should not have to compute again."""


class CorpusBatches:
    """Sequences of tokenized files, in an order that follows from the seed."""

    def __init__(self, corpus: Mix, batch_size: int) -> None:
        self.corpus = corpus
        self.batch_size = batch_size

    def batch_at(self, position: Position) -> tuple[Batch, int]:
        rows = position.rows_after(self.batch_size)
        return self.corpus.batch(position.place, rows), position.place + rows

    def held_out(self) -> Iterator[Batch]:
        return self.corpus.held_out_batches(self.batch_size)

    def store(self, folder: RunFolder) -> None:
        """The tokens are in their cache already."""
