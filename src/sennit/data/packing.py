"""Lays documents out in sequences, and writes them."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import IO, Any

import numpy as np

from sennit.data.columns import Text
from sennit.data.notes import Notes
from sennit.data.tokens import ID, LEARNED, Encoded

NoteImages = Callable[[int, Sequence[Any], np.ndarray], None]
"""Gets a sequence's number, its document's images, and the ids that are left of it."""


class Packer:
    """Writes all tokens to one file, and to another the place where each sequence ends."""

    def __init__(
        self, tokens: IO[bytes], bounds: IO[bytes], seq_len: int, packing: bool, separates: bool, notes: Notes
    ) -> None:
        self._tokens, self._bounds, self._notes = tokens, bounds, notes
        self._seq_len, self._packing, self._separates = seq_len, packing, separates
        self._filled = self._text_length = 0
        self.tokens = self.learned = self.sequences = 0
        self.shares_sequences = False
        self.lengths: Counter[int] = Counter()
        """How many documents have each length, before any is cut."""
        bounds.write(np.int64(0).tobytes())

    def add_all(self, documents: Iterable[Encoded], note_images: NoteImages | None = None) -> None:
        for tokens, source in documents:
            if isinstance(source, Text):
                self._add_text(tokens, source)
            else:
                self._add_whole(tokens, source.images, note_images)
        self._end_sequence()

    def _end_sequence(self) -> None:
        if self._filled:
            self._bounds.write(np.int64(self.tokens).tobytes())
            self.sequences, self._filled = self.sequences + 1, 0

    def _add_text(self, tokens: np.ndarray, part: Text) -> None:
        """Text runs on into the next sequence, so nothing is cut."""
        self._text_length = len(tokens) + (0 if part.starts else self._text_length)
        if part.ends:
            self.lengths[self._text_length] += 1
        if part.starts and not self._packing:
            self._end_sequence()
        self.shares_sequences |= part.starts and self._filled > 0
        while len(tokens):
            room = self._seq_len - self._filled
            self._write(tokens[:room])
            tokens = tokens[room:]

    def _add_whole(self, tokens: np.ndarray, images: Sequence[Any], note_images: NoteImages | None) -> None:
        """An answer is of no use without its prompt, so the two stay in one sequence."""
        self.lengths[len(tokens)] += 1
        kept = tokens[: self._seq_len]
        if kept.max() < LEARNED:
            self._notes.add(f"rows skipped whose answer starts after {self._seq_len} tokens")
            return
        if images and len(kept) < len(tokens):
            # No answer has an image, so a cut at the last learned token goes through none.
            kept = kept[: np.flatnonzero(kept & LEARNED)[-1] + 1]
        self._notes.add(f"rows cut to {self._seq_len} tokens", len(kept) < len(tokens))
        self._notes.add("tokens cut", len(tokens) - len(kept))
        if not (self._packing and self._separates) or self._filled + len(kept) > self._seq_len:
            self._end_sequence()
        self.shares_sequences |= self._filled > 0
        if images and note_images:
            note_images(self.sequences, images, kept & ID)
        self._write(kept)

    def _write(self, tokens: np.ndarray) -> None:
        # Nothing predicts a sequence's first token.
        self.learned += int(np.count_nonzero(tokens[0 if self._filled else 1 :] & LEARNED))
        self._tokens.write(tokens.tobytes())
        self.tokens += len(tokens)
        self._filled += len(tokens)
        if self._filled == self._seq_len:
            self._end_sequence()
