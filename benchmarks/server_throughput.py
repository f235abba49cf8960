"""The reference server's throughput beside real Triton's, on the same Python echo model.

The load comes from perfkit, which checks every answer and leaves the servers most of the CPU.
The servers take turns, so that both meet the same noise. Each figure is the median of its rounds.
"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
from pathlib import Path

import psutil

import perfkit
from testbed import reference, triton

ECHO = """
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            arrays = [pb_utils.get_input_tensor_by_name(r, "x").as_numpy() for r in requests]
            return [pb_utils.InferenceResponse([pb_utils.Tensor("y", each)]) for each in arrays]
"""
CONFIG = """
    max_batch_size: 16
    input { name: "x" data_type: TYPE_FP32 dims: [-1] }
    output { name: "y" data_type: TYPE_FP32 dims: [-1] }
    instance_group { kind: KIND_CPU }
"""
MODELS = {"unbatched": CONFIG, "batched": CONFIG + "dynamic_batching {}"}
# The tensor's label, its elements, the requests in flight, and the ratio to reach.
SIZES = [("64 B", 16, 16, 0.5), ("600 kB", 150_000, 4, 1.0)]


def cpu_s(server):
    root = psutil.Process(server.process.pid)
    return sum(sum(each.cpu_times()[:2]) for each in [root, *root.children(recursive=True)])


def answered(server, model):
    return server.statistics(model)["inference_stats"]["success"]["count"]


def measure(server, protocol, model, elements, in_flight, seconds):
    """Correct answers a second, and the server's CPU microseconds for each request."""
    scenario = {
        "target": server.url(protocol),
        "model": model,
        "requests": [{"name": "echo", "inputs": {"x": [1, elements]}}],
        "load": {"concurrency": in_flight, "warmup": "0.3s", "duration": f"{seconds}s"},
    }
    count, spent_s = answered(server, model), cpu_s(server)
    with tempfile.TemporaryDirectory() as folder:
        run = perfkit.run(scenario, Path(folder, "run"))
        if run.verdict == "fail":
            raise RuntimeError(f"{server.url(protocol)} failed: {run.summary['findings']}")
        rate = run.summary["stages"][0]["requests_per_s"]
    return rate, (cpu_s(server) - spent_s) / (answered(server, model) - count) * 1e6


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--quick", action="store_true", help="one short round of each case")
    rounds, seconds = (1, 1.0) if flags.parse_args().quick else (7, 2.0)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        repository = Path(folder, "models")
        for name, config in MODELS.items():
            triton.write_model(repository, name, config, ECHO)
        servers = [
            stack.enter_context(triton.serve(repository)),
            stack.enter_context(reference.serve("--model-repository", repository)),
        ]
        print(f"{servers[1].device}, {psutil.cpu_count()} cores shared with the client\n")
        print(
            "| Tensor | Protocol | Model | Triton, req/s | Reference, req/s | Ratio | Its range ",
            end="",
        )
        print("| Target | Triton CPU, µs/req | Reference CPU, µs/req |\n" + "|---" * 10 + "|")
        cases = itertools.product(SIZES, ("http", "grpc"), MODELS)
        for (label, elements, in_flight, target), protocol, model in cases:
            results = [
                [measure(each, protocol, model, elements, in_flight, seconds) for each in servers]
                for _ in range(rounds)
            ]
            (theirs, their_us), (ours, our_us) = (
                map(statistics.median, zip(*side, strict=True))
                for side in zip(*results, strict=True)
            )
            ratios = [second[0] / first[0] for first, second in results]
            print(
                f"| {label} | {protocol} | {model} | {theirs:,.0f} | {ours:,.0f} "
                f"| {statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} "
                f"| {target} | {their_us:,.0f} | {our_us:,.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
