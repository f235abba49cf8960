"""Real Triton with echo models, and the measuring of whole client processes against it."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from testbed import harness, triton
from testbed.peers import perf_analyzer_command
from testbed.triton_models import add_model

SIZES = {"64 B": (16, 16), "600 kB": (150_000, 4)}  # FP32 elements, and requests in flight.
_BODIES = {
    "echo": "return xs",
    # As on a GPU, no two answers have the same bytes.
    "noisy": "return [x * np.float32(1 + 1e-3 * self.random.random()) for x in xs]",
}


@contextlib.contextmanager
def echo_server():
    with tempfile.TemporaryDirectory() as folder:
        for name, body in _BODIES.items():
            tensors = {"inputs": {"x": "FP32 [-1]"}, "outputs": {"y": "FP32 [-1]"}}
            add_model(Path(folder, "models"), name, body, settings="dynamic_batching {}", **tensors)
        with triton.serve(Path(folder, "models")) as server:
            yield server


def measured(command, limit_s=600):
    """The output, and the resources used by the process and all that it waited for."""
    with tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output)
        deadline = threading.Timer(limit_s, process.kill)
        deadline.start()
        try:
            _, status, usage = os.wait4(process.pid, 0)
        finally:
            deadline.cancel()
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        text = output.read()
    if process.returncode == -signal.SIGKILL:
        raise TimeoutError(f"{command} was killed, or did not end in {limit_s} s:\n{text}")
    if process.returncode not in (0, 3):  # 3 is perfkit's "client-bound", which still measures.
        raise SystemExit(f"{command} failed:\n{text}")
    return text, usage


def run_perf_analyzer(*flags):
    """As `measured`. With --request-count it now and then goes idle and never ends."""
    command = [*perf_analyzer_command(), *flags]
    for _ in range(2):
        try:
            return measured(command, limit_s=45)
        except TimeoutError:
            print("perf_analyzer did not end; running it again.", file=sys.stderr)
    return measured(command)


def perfkit_command(folder, target, model, elements, load):
    requests = [{"inputs": {"x": [1, elements]}}]
    path = harness.write_scenario(folder, target=target, model=model, requests=requests, load=load)
    return [*harness.PERFKIT, "run", path, "--out", Path(folder, "run")]


def run_perfkit(target, model, elements, load):
    """The summary's one stage, and the resources used. Every check is on, every row is saved."""
    with tempfile.TemporaryDirectory() as folder:
        _, usage = measured(perfkit_command(folder, target, model, elements, load))
        (stage,) = json.loads(Path(folder, "run/summary.json").read_text())["stages"]
    assert stage["counts"]["ok"] == sum(stage["counts"].values())
    return stage, usage


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_head(*cells):
    print()
    print_row(*cells)
    print("|" + "---|" * len(cells))
