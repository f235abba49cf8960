"""Time and peak memory of `perfkit doctor` on large logs. The target is 1 GB in 60 s and 200 MB."""

import argparse
import base64
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from testbed.doctor_logs import PLAN_ERROR, stamp, verbose_request

CHUNK_REQUESTS = 2000


def old_verbose(chance, at_s):
    return verbose_request(at_s, (chance.randint(1, 8), 3, 224, 224), chance.getrandbits(40))


def new_verbose(chance, at_s):
    shape = (chance.randint(1, 8), chance.randint(1, 512))
    return verbose_request(at_s, shape, chance.getrandbits(40), recent=True)


def docker_json(chance, at_s):
    record = {"log": "", "stream": "stderr", "time": "2025-01-01T00:00:00.000000000Z"}
    lines = new_verbose(chance, at_s).splitlines(keepends=True)
    return "".join(json.dumps(record | {"log": x}, separators=(",", ":")) + "\n" for x in lines)


def no_line_breaks(chance, at_s):
    return old_verbose(chance, at_s).replace("\n", " ")


def all_errors(chance, at_s):
    return f"{stamp(at_s, 'E')} [request id: {chance.getrandbits(32)}] Exceeds maximum queue size\n"


def no_two_alike(chance, at_s):
    words = " ".join(base64.b32encode(chance.randbytes(5)).decode() for _ in range(8))
    return f"{stamp(at_s)} the prompt was {words}\n"


KINDS = [old_verbose, new_verbose, docker_json, no_line_breaks, all_errors, no_two_alike]


def write_log(path, kind, size_bytes):
    """The one real fault is in the last line."""
    chance, at_s = random.Random(0), 0.0
    with path.open("w") as file:
        while file.tell() < size_bytes:
            file.write("".join(kind(chance, at_s + n / 100) for n in range(CHUNK_REQUESTS)))
            at_s += CHUNK_REQUESTS / 100
        file.write(f"{stamp(at_s, 'E')} {PLAN_ERROR}\n")


def measure(path):
    start = time.perf_counter()
    command = [sys.executable, "-m", "perfkit", "doctor", "--json", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        output = process.stdout.read()
        _, _, usage = os.wait4(process.pid, 0)
    causes = [finding["cause"] for finding in json.loads(output)["findings"]]
    if "trt-version-mismatch" not in causes:
        sys.exit(f"The fault at the end of the log was missed: {causes}")
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="20 MB logs rather than 1 GB")
    parser.add_argument("--only", choices=[kind.__name__ for kind in KINDS])
    arguments = parser.parse_args()
    print("| Log | MB | Wall s | CPU s | Peak MB |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "server.log")
        for kind in KINDS:
            if arguments.only in (None, kind.__name__):
                write_log(path, kind, 20_000_000 if arguments.quick else 1_000_000_000)
                wall_s, cpu_s, peak_mb = measure(path)
                name, size_mb = kind.__name__.replace("_", " "), path.stat().st_size / 1e6
                print(f"| {name} | {size_mb:.0f} | {wall_s:.1f} | {cpu_s:.1f} | {peak_mb:.0f} |")


if __name__ == "__main__":
    main()
