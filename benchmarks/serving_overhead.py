"""What the reference server adds to ResNet-50 at batch 1, against calling ONNX Runtime directly.

The direct call is `InferenceSession.run`, with spinning threads (the default) and without. Spinning
is far slower on a busy machine, which would flatter the server, so ratios are to the faster one.
The served call is the stock tritonclient's, and includes that client's work. All take turns on the
same file and image, to meet the same noise, with a pause in which spinning threads fall asleep.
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


def direct_call(path, image, spinning):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(spinning)))
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"images": image})[0]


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


def report(direct, served, rounds):
    calls = direct | served
    answers = [call() for call in calls.values()]  # Also the warm-up.
    for answer in answers:
        np.testing.assert_allclose(answer, answers[0], atol=1e-4)
    turns = [{name: turn_ms(call) for name, call in calls.items()} for _ in range(rounds)]
    medians_ms = {name: statistics.median(turn[name] for turn in turns) for name in calls}
    faster = min(direct, key=medians_ms.get)
    print("| Path | Median, ms | Best round, ms | Ratio to direct | Its quartiles | Target |")
    print("|---" * 6 + "|")
    for name in calls:
        cells = ["", "", ""]
        if name in served:
            ratios = [turn[name] / turn[faster] for turn in turns]
            low, ratio, high = statistics.quantiles(ratios)
            verdict = "met" if ratio <= TARGET_RATIO else "missed"
            cells = [f"{ratio:.2f}", f"{low:.2f} to {high:.2f}", f"{TARGET_RATIO:.2f}: {verdict}"]
        best_ms = min(turn[name] for turn in turns)
        print(f"| {name} | {medians_ms[name]:.1f} | {best_ms:.1f} | {' | '.join(cells)} |")


def main():
    flags = argparse.ArgumentParser(description=__doc__)
    flags.add_argument("--quick", action="store_true", help="6 rounds in place of 60")
    rounds = 6 if flags.parse_args().quick else 60
    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        write_resnet50(Path(folder), {"accelerator": "cpu"})
        path = Path(folder, "resnet50/1/model.onnx")
        direct = {
            "Direct, spinning": direct_call(path, image, spinning=True),
            "Direct, not spinning": direct_call(path, image, spinning=False),
        }
        with reference.serve("--model-repository", folder) as server:
            cores = psutil.cpu_count()
            print(f"{server.device}, {cores} cores, ONNX Runtime {onnxruntime.__version__}\n")
            served = {
                "Served over gRPC": served_call(tritonclient.grpc, server.address("grpc"), image),
                "Served over HTTP": served_call(tritonclient.http, server.address("http"), image),
            }
            report(direct, served, rounds)


if __name__ == "__main__":
    main()
