"""How much the client adds to a latency, and how punctually it sends."""

import argparse
import re
import statistics

from benchmarks._echo import echo_server, print_head, print_row, run_perf_analyzer, run_perfkit
from testbed.harness import PROTOCOLS

ELEMENTS = 16


def analyzer_p50_us(server, protocol, count):
    flags = [
        "-m",
        "echo",
        "-i",
        protocol,
        "-u",
        server.address(protocol),
        "--shape",
        f"x:{ELEMENTS}",
    ]
    text, _ = run_perf_analyzer(*flags, "--request-count", count)
    return int(re.search(r"p50 latency: (\d+)", text)[1])


def perfkit_p50_us(server, protocol, count):
    stage, _ = run_perfkit(server.url(protocol), "echo", ELEMENTS, {"count": count})
    return 1000 * stage["latency_ms"]["p50"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round")
    rounds, count, duration = (1, 2000, "3s") if parser.parse_args().quick else (3, 6000, "10s")
    with echo_server() as server:
        print(f"p50 at concurrency 1 in microseconds, the median of {rounds} rounds taken in turn.")
        print_head("Protocol", "perfkit", "perf_analyzer", "Ratio")
        for protocol in PROTOCOLS:
            clients = (perfkit_p50_us, analyzer_p50_us)
            pairs = [[each(server, protocol, count) for each in clients] for _ in range(rounds)]
            ours, theirs = map(statistics.median, zip(*pairs, strict=True))
            print_row(protocol, f"{ours:.0f}", f"{theirs:.0f}", f"{ours / theirs:.2f}")
        print("\nperfkit's own send lag at 1,000 requests a second, in microseconds.")
        print_head("Protocol", "p50", "p99", "Load process, share of a core")
        for protocol in PROTOCOLS:
            load = {"rate": 1000, "duration": duration}
            stage, _ = run_perfkit(server.url(protocol), "echo", ELEMENTS, load)
            lags = (f"{1000 * stage['send_lag_ms'][level]:.0f}" for level in ("p50", "p99"))
            print_row(protocol, *lags, f"{stage['by_worker']['0']['cpu_cores']:.0%}")


if __name__ == "__main__":
    main()
