"""A real S3 server, SeaweedFS, on this machine's loopback. It reports to no one."""

import os
import random
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import fsspec
import pytest

from sennit.core import storage

WEED = shutil.which("weed") or Path(__file__).parents[2] / ".venv-seaweedfs/bin/weed"
SECRET = "a-secret-of-this-test"
BUCKET = "s3://bucket"


def _free_ports():
    """Below those that Linux gives to outgoing connections, one of which could take a killed server's port."""
    ports = range(10_000, 32_768)
    for port in random.SystemRandom().sample(ports, len(ports)):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port


class Store:
    def __init__(self, folder):
        self.folder = folder
        names = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]
        self.ports = dict(zip(names, _free_ports(), strict=False))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.ports['s3.port']}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_MAX_ATTEMPTS": "1",
        }

    def start(self):
        command = [WEED, "server", f"-dir={self.folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
        command += ["-master.telemetry=false", "-master.peers=none", "-s3.port.iceberg=0"]
        command += ["-master.volumeSizeLimitMB=1024", "-volume.max=64", "-volume.preStopSeconds=0"]
        command += [f"-{name}={port}" for name, port in self.ports.items()]
        with (self.folder / "log").open("a") as log:
            self.server = subprocess.Popen(command, stdout=log, stderr=log, cwd=self.folder)
        deadline = time.monotonic() + 120
        while not self._takes_writes():
            assert self.server.poll() is None and time.monotonic() < deadline, (self.folder / "log").read_text()[-3000:]
            time.sleep(0.2)

    def _takes_writes(self):
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", self.ports["s3.port"])).close()
            with suppress(FileExistsError):
                fsspec.filesystem("s3", use_listings_cache=False).mkdir(BUCKET)
            # Too large to be kept among the names, so it needs the volume server too.
            storage.place(f"{BUCKET}/.ready").write_bytes(bytes(2**16))
            return True
        return False

    def kill(self):
        self.server.kill()
        self.server.wait()


@contextmanager
def running_store(folder):
    """This process and its ranks reach it as `BUCKET`."""
    if not Path(WEED).exists():
        pytest.skip("needs SeaweedFS, which `make test` installs if it finds micromamba")
    s3fs = pytest.importorskip("s3fs")
    store = Store(folder)
    with mock.patch.dict(os.environ, store.environment):
        s3fs.S3FileSystem.clear_instance_cache()
        try:
            store.start()
            yield store
        finally:
            store.kill()
            s3fs.S3FileSystem.clear_instance_cache()


def copy(source, target):
    """A folder, to the store or from it."""
    source, target = storage.place(source), storage.place(target)
    for file in storage.files_under(source):
        storage.copy_file(file, target / storage.name_within(file, source))
    return target
