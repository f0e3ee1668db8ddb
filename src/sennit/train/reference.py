"""DPO's reference model is the one that a run starts from. Only its log-probabilities are kept, one for each answer."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from sennit.core.world import World
from sennit.data.corpus import Corpus
from sennit.data.mix import Batch, Mix, Sequences


class Reference:
    def __init__(self, mix: Mix, model: str) -> None:
        """`model` identifies the weights that the run starts from."""
        self._mix, self._model = mix, model
        self._sums = {
            self._key(corpus): np.full((corpus.held_out.stop, 2), np.nan, np.float32) for corpus, *_ in mix.parts
        }

    def _key(self, corpus: Corpus) -> str:
        return f"{self._model} {corpus.fingerprint}"

    def load(self, file: Path, world: World) -> None:
        """What the file lacks, or all of it if it is damaged, is computed again."""
        stored = {}
        if world.rank == 0:
            with suppress(OSError, SafetensorError, TypeError), safe_open(file, "np") as opened:
                if (opened.metadata() or {}).get("checksum") == _checksum(found := load_file(file)):
                    stored = found
        self._sums |= {key: sums for key, sums in world.gather_objects(stored)[0].items() if key in self._sums}

    def complete(self, engine: Any, needed: Iterable[tuple[Corpus, int]], pairs: int) -> None:
        """Call it while `engine` still has the weights that the run starts from."""
        missing = [
            (corpus, at) for corpus, at in dict.fromkeys(needed) if np.isnan(self._sums[self._key(corpus)][at, 0])
        ]
        if missing and engine.rank == 0:
            print(f"Computing the reference's log-probabilities for {len(missing):,} pairs.", flush=True)
        for some in (missing[start : start + pairs] for start in range(0, len(missing), pairs)):
            sums = engine.log_probs(self._mix.batch_of(some)).sum(dim=1).view(-1, 2)
            for (corpus, number), pair in zip(some, sums.numpy(), strict=True):
                self._sums[self._key(corpus)][number] = pair

    def store(self, file: Path) -> None:
        save_file(self._sums, draft := file.with_suffix(".partial"), {"checksum": _checksum(self._sums)})
        draft.replace(file)

    def batch_of(self, sequences: Sequences) -> Batch:
        sums = np.concatenate([self._sums[self._key(corpus)][number] for corpus, number in sequences])
        return self._mix.batch_of(sequences) | {"reference_log_probs": torch.from_numpy(sums)}


def _checksum(sums: dict[str, np.ndarray]) -> str:
    parts = (f"{key} {sums[key].dtype} {sums[key].shape}".encode() + sums[key].tobytes() for key in sorted(sums))
    return hashlib.sha256(b"".join(parts)).hexdigest()
