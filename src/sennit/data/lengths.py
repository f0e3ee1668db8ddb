"""Chooses the length of a sequence from the data, where the user gives none."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from sennit.data.columns import Text
from sennit.data.tokens import Encoded

USUAL_LENGTH = 2048
LONGEST_PACKED = 4096
LEAST_FOR_TEXT = 128
STEP = 64
SEQUENCES = 8192
"""Small data gets short sequences, so that an epoch has enough steps to learn from. This many are 1,024 steps of 8."""
USUAL_SHARE = 0.95


def choose_length(documents: Iterator[Encoded], context: int) -> tuple[int, Iterator[Encoded]]:
    """The length up to which sequences are filled, and all the documents again. A longer row gets its own sequence.

    It holds the usual row, so a few long ones do not lengthen the rest. Only the start of large data is looked at.
    """
    seen: list[Encoded] = []
    rows: list[int] = []
    total = 0
    for tokens, source in documents:
        if isinstance(source, Text):
            seen.append(Encoded(tokens, replace(source, text="")))
        else:
            seen.append(Encoded(tokens, source._replace(text="", spans=[])))
            rows.append(len(tokens))
        total += len(tokens)
        if total >= USUAL_LENGTH * SEQUENCES:
            break
    usual_row = int(np.quantile(rows, USUAL_SHARE, method="higher")) if rows else LEAST_FOR_TEXT
    length = max(min(usual_row, LONGEST_PACKED), min(total // SEQUENCES, USUAL_LENGTH))
    return min(-(-length // STEP) * STEP, context), itertools.chain(seen, documents)
