"""What the reference server adds to ResNet-50 at batch 1, against calling ONNX Runtime directly.

The direct call is `InferenceSession.run` with ONNX Runtime's default threading. The served one is
the stock tritonclient's, so it includes that client's work. All take turns on the same file and
image, to meet the same noise, with a pause in which a spinning thread pool falls asleep.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import psutil
import tritonclient.grpc
import tritonclient.http

from perfkit_server.models.benchmark import write_resnet50
from testbed import reference

TARGET_RATIO = 1.10
CALLS_PER_TURN = 3
PAUSE_S = 0.3
DIRECT = "ONNX Runtime, called directly"


def served_call(library, address, image):
    connection = library.InferenceServerClient(address)

    def call():
        tensor = library.InferInput("images", list(image.shape), "FP32")
        tensor.set_data_from_numpy(image)
        return connection.infer("resnet50", [tensor]).as_numpy("logits")

    return call


def turn_ms(call):
    time.sleep(PAUSE_S)
    latencies_ms = []
    for _ in range(CALLS_PER_TURN):
        start_s = time.perf_counter()
        call()
        latencies_ms.append((time.perf_counter() - start_s) * 1e3)
    return statistics.median(latencies_ms)


def report(calls, rounds):
    expected = calls[DIRECT]()
    for call in calls.values():  # Also the warm-up.
        np.testing.assert_allclose(call(), expected, atol=1e-4)
    turns = [{name: turn_ms(call) for name, call in calls.items()} for _ in range(rounds)]
    print("| Path | Median, ms | Ratio to direct | Quartiles of the ratio | Target |")
    print("|---" * 5 + "|")
    for name in calls:
        low, ratio, high = statistics.quantiles(each[name] / each[DIRECT] for each in turns)
        verdict = f"{TARGET_RATIO:.2f}: {'met' if ratio <= TARGET_RATIO else 'missed'}"
        comparison = (
            "| |" if name == DIRECT else f"{ratio:.2f} | {low:.2f} to {high:.2f} | {verdict}"
        )
        print(f"| {name} | {statistics.median(each[name] for each in turns):.1f} | {comparison} |")


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--quick", action="store_true", help="6 rounds in place of 30")
    rounds = 6 if flags.parse_args().quick else 30
    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        write_resnet50(Path(folder), {"accelerator": "cpu"})
        path = Path(folder, "resnet50/1/model.onnx")
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        with reference.serve("--model-repository", folder) as server:
            cores = psutil.cpu_count()
            print(f"{server.device}, {cores} cores, ONNX Runtime {onnxruntime.__version__}\n")
            calls = {
                DIRECT: lambda: session.run(None, {"images": image})[0],
                "Served over gRPC": served_call(tritonclient.grpc, server.address("grpc"), image),
                "Served over HTTP": served_call(tritonclient.http, server.address("http"), image),
            }
            report(calls, rounds)


if __name__ == "__main__":
    main()
