"""Starts perfkit's reference server as a child process, on free loopback ports."""

import contextlib
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from testbed.triton import Triton

COMMAND = [sys.executable, "-m", "perfkit_server"]
ANY_PORTS = ["--http-port=0", "--grpc-port=0", "--metrics-port=0"]


@dataclass
class Reference(Triton):
    device: str


@contextlib.contextmanager
def serve(*flags, env=None):
    """The server, once it is ready. Raises with its log if it exits first."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "server.log")
        with log.open("wb") as errors:
            process = subprocess.Popen(
                [*COMMAND, *ANY_PORTS, "--managed", *map(str, flags)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=errors,
                env=env,
            )
        with process:  # Leaving closes its stdin, which stops it.
            line = process.stdout.readline()
            if not line:
                raise RuntimeError(f"The server did not start:\n{log.read_text()[-8000:]}")
            ready = json.loads(line)
            ports = [int(ready[each].rpartition(":")[2]) for each in ("http", "grpc", "metrics")]
            yield Reference(process, *ports, log, ready["device"])
