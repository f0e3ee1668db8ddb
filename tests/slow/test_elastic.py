"""One of two machines freezes. The other names its rank, and torchrun goes on without it."""

import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from runs import column, command, steps_done, wait_for, write_inputs

pytestmark = pytest.mark.slow


def test_torchrun_goes_on_with_fewer_ranks(tmp_path):
    out, log = tmp_path / "run", tmp_path / "log"
    arguments = command(write_inputs(tmp_path), out, "--steps", "100000", "--save-every", "2", "--rank-timeout", "4")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=1:2", "--max-restarts=2", "--rdzv-id=elastic"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    with ExitStack() as cleanup:
        file, launchers = cleanup.enter_context(log.open("w")), []
        for is_host in (1, 0):
            line = [*torchrun, f"--rdzv-conf=is_host={is_host},last_call_timeout=8,keep_alive_interval=1"]
            launcher = subprocess.Popen([*line, "-m", "sennit", *arguments], stdout=file, stderr=file)
            launchers.append(cleanup.enter_context(launcher))
            cleanup.callback(launcher.terminate)
        wait_for(lambda: steps_done(out) >= 3 and "Ranks: 2" in log.read_text())
        (frozen,) = psutil.Process(launchers[1].pid).children()
        rank = frozen.environ()["RANK"]
        cleanup.callback(frozen.kill)
        launchers[1].kill()
        frozen.suspend()
        wait_for(lambda: "Resuming after step" in log.read_text().partition("no sign of life")[2])
        reached = steps_done(out)
        wait_for(lambda: steps_done(out) > reached)
    _, message, afterwards = log.read_text().partition(f"sennit: Rank {rank} has given no sign of life for 4 seconds")
    assert message and "Ranks: 1" in afterwards and "Stopped and saved" in afterwards
    assert column(out, "step") == list(range(1, steps_done(out) + 1))
