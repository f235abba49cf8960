"""Client CPU for each request: perfkit, perf_analyzer, tritonclient and Locust on one Triton.

Each client runs twice, with few requests and with many. The difference in the CPU time of all
its processes, over the difference in requests, leaves start-up out and the report's growth in.
"""

import argparse
import sys

from benchmarks._echo import SIZES, echo_server, measured, print_head, print_row, run_perfkit
from testbed.harness import PROTOCOLS
from testbed.peers import perf_analyzer_command

FEW = 200
MANY = {"64 B": 80_000, "600 kB": 5_000}


def cpu_us(run, many):
    few_s, many_s = (usage.ru_utime + usage.ru_stime for usage in (run(FEW), run(FEW + many)))
    return 1e6 * (many_s - few_s) / many


def costs_us(server, protocol, model, size, share):
    (elements, in_flight), many = SIZES[size], int(MANY[size] * share)
    address = server.address(protocol)

    def perfkit(count):
        load = {"concurrency": in_flight, "count": count}
        return run_perfkit(server.url(protocol), model, elements, load)[1]

    def analyzer(mode):
        flags = ["-m", model, "-i", protocol, "-u", address, "--shape", f"x:{elements}", mode]
        flags += ["--concurrency-range", in_flight, "--request-count"]
        return lambda count: measured([*perf_analyzer_command(), *flags, count])[1]

    def other(client):
        command = [sys.executable, "-m", "benchmarks._other_clients", client, protocol, address]
        return lambda count: measured([*command, elements, in_flight, count])[1]

    costs = [
        cpu_us(perfkit, many),
        *(cpu_us(analyzer(m), many // 4) for m in ("--sync", "--async")),
    ]
    others = ("tritonclient", "locust") if model == "echo" else ()
    return costs + [cpu_us(other(client), many // 8) for client in others]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a fifth of the requests")
    share = 0.2 if parser.parse_args().quick else 1
    clients = ("perfkit", "perf_analyzer sync", "async", "tritonclient", "Locust")
    print(
        "Microseconds of client CPU for each request. The ratio is to perf_analyzer's cheaper mode."
    )
    print_head("Answers", "Tensors", "Protocol", *clients, "Ratio", "Target")
    with echo_server() as server:
        for model, answers, target in (("echo", "exact", "0.33"), ("noisy", "all differ", "0.67")):
            for size in SIZES:
                for protocol in PROTOCOLS:
                    costs = costs_us(server, protocol, model, size, share)
                    cells = [f"{each:,.0f}" for each in costs] + [""] * (len(clients) - len(costs))
                    ratio = f"{costs[0] / min(costs[1:3]):.2f}"
                    print_row(answers, size, protocol, *cells, ratio, target)


if __name__ == "__main__":
    main()
