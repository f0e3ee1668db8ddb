"""The batches of a run: one source or several, with weights, and what is measured on."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch

from sennit.data.cache import Target, cached_corpus
from sennit.data.corpus import Corpus
from sennit.data.images import FoundImages
from sennit.data.opening import Dataset, open_dataset
from sennit.data.options import DataOptions, Mixed
from sennit.data.sources import VALIDATION, MissingSplit
from sennit.data.tokens import ID, LEARNED, STARTS
from sennit.errors import DataError

Batch = dict[str, torch.Tensor]
Sequences = list[tuple[Corpus, int]]


class Part(NamedTuple):
    corpus: Corpus
    weight: Fraction
    """0 for data that is only measured on."""
    left_out: str


def source_at(place: int, weights: Sequence[Fraction]) -> tuple[int, int]:
    """Which source has this place of the mix, and its own place. It needs no state, so a resume is exact.

    The first source takes its share of the places at even distances. The others share out the rest in the same way.
    """
    for source, weight in enumerate(weights):
        share = weight / sum(weights[source:])
        taken = math.ceil(place * share)
        if math.ceil((place + 1) * share) > taken:
            return source, taken
        place -= taken
    raise AssertionError("The last source takes every place that is left.")


class Mix:
    def __init__(self, parts: Sequence[Part], target: Target, seed: int) -> None:
        self.parts = parts
        self.target = target
        self._seed = seed
        self._trained = [part for part in parts if part.weight]
        self._weights = [part.weight for part in self._trained]
        self.sequences = math.ceil(parts[0].corpus.sequences * sum(self._weights) / parts[0].weight)
        """In an epoch, which is one pass over the first source."""
        self._restarts_positions = any(part.corpus.facts["restarts_positions"] for part in self._trained)

    @property
    def fingerprint(self) -> str:
        if len(self._trained) == 1:
            return self._trained[0].corpus.fingerprint
        return hashlib.sha256(repr([(p.corpus.fingerprint, p.weight) for p in self._trained]).encode()).hexdigest()

    @property
    def new_stop_ids(self) -> list[int]:
        """The tokens that end an answer, but at which the model's generation does not stop yet."""
        used = {stop for part in self._trained for stop in part.corpus.facts["stop_ids"]}
        return sorted(used - set(self.target.stop_ids))

    @property
    def seq_len(self) -> int:
        """What sequences are filled to. Only a row that has one to itself is longer."""
        return self.parts[0].corpus.facts["seq_len"]

    @property
    def longest_sequence(self) -> int:
        """In the tokens that a pass computes."""
        names = ["longest_sequence", "longest_apart"] if self.target.runs_apart else ["longest_sequence"]
        return max(part.corpus.facts[name] for part in self.parts for name in names)

    def answers_lost(self, length: int | None = None) -> float:
        """The share of the answers' tokens that the run's cut loses, or that a cut at this power of two would."""
        facts = [part.corpus.facts for part in self._trained]
        answers = sum(each["answers"] for each in facts)
        if length is None:
            return sum(each["answers_lost"] for each in facts) / max(1, answers)
        return (answers - sum(sum(each["answers_by_place"][: length.bit_length()]) for each in facts)) / max(1, answers)

    @property
    def has_held_out(self) -> bool:
        return any(part.corpus.held_out or not part.weight for part in self.parts)

    def batch(self, start: int, rows: int) -> Batch:
        return self.batch_of(self.in_stream(start, rows), self._restarts_positions)

    def in_stream(self, start: int, count: int) -> Sequences:
        """The sequences from place `start` of an endless stream."""
        places = (source_at(place, self._weights) for place in range(start, start + count))
        corpora = ((self._trained[source].corpus, place) for source, place in places)
        return [(corpus, corpus.in_stream(place, self._seed)) for corpus, place in corpora]

    def held_out(self, count: int) -> Iterator[Sequences]:
        """So many at a time."""
        for corpus, weight, _ in self.parts:
            numbers = corpus.held_out if weight else range(corpus.sequences)
            for start in range(0, len(numbers), count):
                yield [(corpus, number) for number in numbers[start : start + count]]

    def held_out_batches(self, rows: int) -> Iterator[Batch]:
        return (self.batch_of(some, some[0][0].facts["restarts_positions"]) for some in self.held_out(rows))

    def batch_of(self, sequences: Sequences, restarts_positions: bool = False) -> Batch:
        """A preference pair gives two rows."""
        rows = [corpus.sequence(number) for corpus, number in sequences]
        if sequences[0][0].facts["is_paired"]:
            rows = [half for row in rows for half in np.split(row, np.flatnonzero(row & STARTS)[1:])]
        batch = _stack(rows, restarts_positions)
        if self.target.pads_left:
            batch = _padded_on_the_left(batch)
        images = [image for corpus, number in sequences for image in corpus.images(number)]
        processor = self.target.processor
        return batch | processor.inputs(images, batch["input_ids"]) if processor and images else batch


def prepare(source: str, target: Target, options: DataOptions, seed: int) -> Mix:
    """Any number of processes may call this at once."""
    try:
        return _prepare(source, target, options, seed)
    except FoundImages as found:
        where = str(found)
    return _prepare(source, target.for_images(where), options, seed)


def _prepare(source: str, target: Target, options: DataOptions, seed: int) -> Mix:
    named = [Mixed(source, Fraction(1), {}), *options.mixed]
    has_images = target.processor is not None
    sources = []
    for name, weight, columns in named:
        its_options = options.with_columns(columns)
        sources.append((open_dataset(name, its_options, has_images), weight, its_options))
    given = [_to_measure_on(options.eval_data, options)] if options.eval_data else []
    first = cached_corpus(sources[0][0], target, options)
    if target.seq_len is None:
        target = replace(target, fills_to=first.facts["seq_len"])
    for_measuring = replace(options, held_out=0)
    measured = [Part(cached_corpus(data, target, for_measuring), Fraction(0), data.left_out) for data in given]
    parts = list[Part]()
    for data, weight, its_options in sources:
        for_measuring = replace(its_options, held_out=0)
        left_out = data.left_out
        if data.validation and (options.eval_data or options.held_out):
            left_out += f" Left out for --eval-data or --held-out: {data.validation_name}."
        elif data.validation:
            try:
                measured.append(Part(cached_corpus(data.validation(), target, for_measuring), Fraction(0), ""))
            except DataError as error:
                # Nobody asked for it, so it does not stop the run.
                left_out += f" The validation split is left out: {error}"
        parts.append(Part(cached_corpus(data, target, its_options) if parts else first, weight, left_out))
    return Mix(parts + measured, target, seed)


def _to_measure_on(source: str, options: DataOptions) -> Dataset:
    """A source's validation split, or else its test split, or else all of it."""
    for split in (*VALIDATION, "test"):
        with suppress(MissingSplit):
            return open_dataset(source, replace(options, split=split))
    return open_dataset(source, replace(options, split="train"))


def _padded_on_the_left(batch: Batch) -> Batch:
    paddings = (batch["attention_mask"] == 0).sum(dim=1).tolist()
    return {key: torch.stack(list(map(torch.roll, rows, paddings))) for key, rows in batch.items()}


def _stack(rows: list[np.ndarray], restarts_positions: bool) -> Batch:
    columns = torch.arange(max(2, *map(len, rows)))
    marked = torch.from_numpy(np.stack([np.pad(row, (0, len(columns) - len(row))) for row in rows])).long()
    is_real = columns < torch.tensor([len(row) for row in rows])[:, None]  # [rows, length]
    ids = marked & ID
    batch = {"input_ids": ids, "labels": ids.masked_fill(((marked & LEARNED) == 0) | (columns == 0), -100)}
    if not restarts_positions:
        return batch | {"attention_mask": is_real.long()}
    # transformers keeps documents apart where the positions restart, but only if it gets no attention_mask.
    document_starts = (columns * ((marked & STARTS) != 0)).cummax(dim=1).values
    return batch | {"position_ids": columns - document_starts, "real_tokens": is_real}
