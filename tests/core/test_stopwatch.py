"""The phases of a step, and the waits inside them, on a clock that the test moves."""

import threading
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from sennit.core import stopwatch
from sennit.core.stopwatch import Stopwatch, waiting_for_peers
from sennit.core.world import HOST, Group


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(stopwatch, "time", clock)
    return clock


def wait(clock, seconds):
    with waiting_for_peers():
        clock.now += seconds


def test_a_wait_counts_once_in_any_thread_and_takes_nothing_from_its_phase(clock):
    watch = Stopwatch(HOST)
    with watch.timing("backward"):
        with watch.timing("forward"), waiting_for_peers():
            wait(clock, 1)
        clock.now += 2
        thread = threading.Thread(target=wait, args=(clock, 4))
        thread.start()
        thread.join()
    wait(clock, 8)
    assert watch.take() == {"forward": 1, "backward": 6, "wait": 5}
    assert watch.take() == {"wait": 0}


@pytest.mark.parametrize("collective", ["all_reduce", "all_gather", "broadcast"])
def test_a_groups_collectives_are_waits_unless_they_carry_messages(clock, collective):
    def take_a_second(*_, **__):
        clock.now += 1

    watch = Stopwatch(HOST)
    with mock.patch.object(torch.distributed, collective, take_a_second), watch.timing("sync"):
        for group in (Group(2), Group(2, for_messages=True), Group(1)):
            getattr(group, collective)(torch.ones(1))
    assert watch.take() == {"sync": 2, "wait": 1}
