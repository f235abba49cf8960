"""Peak memory against the number of requests, and a soak of perfkit and its reference server."""

import argparse
import contextlib
import subprocess
import tempfile
import time

import psutil

from benchmarks._echo import echo_server, perfkit_command, print_head, print_row, run_perfkit

MB = 1e6


def peak_growth(few):
    print("Peak memory of the largest process, report included.")
    print_head("Requests", "Peak MB", "Bytes for each added request")
    with echo_server() as server:
        loads = ({"concurrency": 16, "count": count} for count in (few, 10 * few))
        usages = [run_perfkit(server.url("grpc"), "echo", 16, load)[1] for load in loads]
    small, large = (1024 * usage.ru_maxrss for usage in usages)
    print_row(f"{few:,}", f"{small / MB:.0f}", "")
    print_row(f"{10 * few:,}", f"{large / MB:.0f}", f"{(large - small) / (9 * few):.0f}")


def soak(seconds):
    roles = {"perfkit_server": "reference server", "perfkit.load.worker": "load process"}
    marks = [seconds * tenth // 10 for tenth in (1, 3, 5, 7, 10)]
    readings = {}
    with tempfile.TemporaryDirectory() as folder:
        load = {"concurrency": 8, "duration": f"{seconds + 2}s"}
        command = perfkit_command(folder, "reference", "echo", 16, load)
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        ) as run:
            next(line for line in run.stderr if line.startswith("Concurrency"))
            started, main = time.monotonic(), psutil.Process(run.pid)
            processes = {"checks and storage": main}
            processes |= {roles[w]: p for p in main.children() for w in p.cmdline() if w in roles}
            for mark in marks:
                time.sleep(started + mark - time.monotonic())
                for role, process in processes.items():
                    with contextlib.suppress(psutil.NoSuchProcess):
                        readings.setdefault(role, []).append(process.memory_info().rss)
            verdict = run.communicate()[0].splitlines()[-2]
    print(f"\nResident MB during a soak. {verdict}")
    print_head("Process", *(f"{mark} s" for mark in marks))
    for role, sizes in readings.items():
        print_row(role, *(f"{size / MB:.1f}" for size in sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="fewer requests and a short soak")
    is_quick = parser.parse_args().quick
    peak_growth(10_000 if is_quick else 100_000)
    soak(30 if is_quick else 600)


if __name__ == "__main__":
    main()
