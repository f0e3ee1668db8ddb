"""Shares shards out among a job's ranks, and among each rank's cores.

No rank is told what to do. Each starts on its own share, and then takes whatever is still undone. So ranks that share
a cache finish together, and a machine that has a cache of its own ends up with all of it.
"""

import math
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from torch.distributed import PrefixStore

from sennit.core.launch import exit_with_parent, usable_cores
from sennit.core.storage.locks import Taken
from sennit.data.cache import Record
from sennit.errors import DataError, SennitError

REPORT_SECONDS = 30
FAILURE = "data failure"
ARRIVALS = "data arrivals"

Work = Callable[[int, bool], Record]
"""Gets a shard's number, and whether to wait for another process that is at it. If not, it raises `Taken`."""
_work: Work


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    store: Any = None
    """The job's. Through it a rank that meets a bad row stops the others, which may have hours to go."""

    def each_shard(self, work: Work, count: int, verb: str) -> list[Record]:
        if count == 1:
            return [work(0, True)]
        others = [number for number in range(count) if number % self.size != self.rank]
        random.Random(self.rank).shuffle(others)
        order = [*range(self.rank, count, self.size), *others]
        records: dict[int, Record] = {}
        reported = time.monotonic()
        with self._sharing_failure(), _workers(work, min(count, cores_for_rank())) as run:
            for wait in (False, True):
                undone = [number for number in order if number not in records]
                for number, record in zip(undone, run(undone, wait), strict=True):
                    records |= {} if record is None else {number: record}
                    if self.store is not None and self.store.check([FAILURE]):
                        raise DataError(self.store.get(FAILURE).decode())
                    if self.rank == 0 and time.monotonic() > reported + REPORT_SECONDS:
                        print(f"{verb} {len(records):,} of {count:,} shards.", file=sys.stderr, flush=True)
                        reported = time.monotonic()
        return [records[number] for number in range(count)]

    @contextmanager
    def _sharing_failure(self) -> Iterator[None]:
        try:
            yield
        except SennitError as error:
            if self.store is not None:
                self.store.compare_set(FAILURE, "", str(error))
            raise
        except OSError as error:
            if self.store is not None:
                said = f"Rank {self.rank} cannot keep its tokens: {error}. Make room, or give --cache-dir."
                self.store.compare_set(FAILURE, "", said)
            raise

    @contextmanager
    def waiting_for_all(self) -> Iterator[None]:
        """After the body, waits for the other ranks with no time limit.

        A collective would give up, since a machine whose cache is empty can take hours longer than the others. The
        heartbeat notices a rank that dies meanwhile.
        """
        try:
            yield
        except (SennitError, OSError):
            self._wait_for_all()
            raise
        except BaseException:
            # The others find in their next collective that this rank has gone.
            if self.store is not None:
                self.store.add(ARRIVALS, 1)
            raise
        self._wait_for_all()

    def _wait_for_all(self) -> None:
        if self.store is None:
            return
        # The count runs on from one meeting to the next.
        everyone = math.ceil(self.store.add(ARRIVALS, 1) / self.size) * self.size
        started = time.monotonic()
        while self.store.add(ARRIVALS, 0) < everyone:
            # The longer it has taken, the less often the store is asked.
            time.sleep(min(1.0, (time.monotonic() - started) / 10))

    def for_task(self, name: str) -> "Team":
        """A failure of one source does not stop the next, since a run may do without a validation split."""
        return self if self.store is None else replace(self, store=PrefixStore(name, self.store))


ALONE = Team()


def cores_for_rank() -> int:
    return max(1, usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextmanager
def _workers(work: Work, count: int) -> Iterator[Callable[[list[int], bool], Iterator[Record | None]]]:
    """Processes, since templates and JSON run under Python's lock. They are forked, as a DataLoader's are."""
    if count == 1:
        yield lambda numbers, wait: (_attempt(work, number, wait) for number in numbers)
        return
    # Each worker is one core's worth. The tokenizer's own threads would not survive the fork anyway.
    with _setting("TOKENIZERS_PARALLELISM", "false"):
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _start_worker, (work,))
        try:
            yield lambda numbers, wait: pool.map(_in_worker, numbers, [wait] * len(numbers))
        except BrokenProcessPool:
            raise DataError(
                "A process that prepared the data has died, perhaps for lack of memory. The same command goes on "
                "from the shards that are done."
            ) from None
        finally:
            pool.shutdown(cancel_futures=True)


@contextmanager
def _setting(name: str, value: str) -> Iterator[None]:
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if before is None else {name: before})


def _attempt(work: Work, number: int, wait: bool) -> Record | None:
    with suppress(Taken):
        return work(number, wait)
    return None


def _start_worker(work: Work) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _in_worker(number: int, wait: bool) -> Record | None:
    return _attempt(_work, number, wait)
