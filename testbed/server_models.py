"""The Python-backend repository that the reference server and real Triton both serve in tests."""

import contextlib
import tempfile
from pathlib import Path

from testbed.server_clients import floats, metric, wait_for
from testbed.triton import write_model

# y is x, plus b where given. `info` tells of the execution: its number, rows and requests, the
# request's place in it, and the model's version. Parameters make a request wait, fail or raise.
PROBE = """
    import json, os, time
    import numpy as np
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def initialize(self, args):
            self.executions, self.version = 0, int(args["model_version"])

        def execute(self, requests):
            self.executions += 1
            xs = [pb_utils.get_input_tensor_by_name(r, "x").as_numpy() for r in requests]
            responses = []
            for place, (request, x) in enumerate(zip(requests, xs)):
                parameters = json.loads(request.parameters() or "{}")
                if gate := parameters.get("gate"):
                    open(gate + "/entered", "w").close()
                    while os.path.exists(gate + "/shut"):
                        time.sleep(0.002)
                if "raise" in parameters:
                    raise ValueError("raised on request")
                if "fail" in parameters:
                    error = pb_utils.TritonError("failed on request")
                    responses.append(pb_utils.InferenceResponse(error=error))
                    continue
                b = pb_utils.get_input_tensor_by_name(request, "b")
                info = [self.executions, sum(map(len, xs)), len(xs), place, self.version]
                responses.append(pb_utils.InferenceResponse([
                    pb_utils.Tensor("y", x if b is None else x + b.as_numpy()),
                    pb_utils.Tensor("info", np.array([info] * len(x), np.int32)),
                ]))
            return responses
"""
# Returns each input, in_NAME, as out_NAME.
MIRROR = """
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            return [
                pb_utils.InferenceResponse([
                    pb_utils.Tensor(t.name().replace("in_", "out_"), t.as_numpy().copy())
                    for t in request.inputs()
                ])
                for request in requests
            ]
"""
# Keeps a sum for each sequence, and shows the controls and the position in the batch.
SEQUENCE_SUMS = """
    import numpy as np
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        sums = {}

        def execute(self, requests):
            responses = []
            for slot, request in enumerate(requests):
                x, start, end, ready, corrid = (
                    pb_utils.get_input_tensor_by_name(request, name).as_numpy().item()
                    for name in ("x", "START", "END", "READY", "CORRID")
                )
                if ready:
                    self.sums[corrid] = x + (0 if start else self.sums[corrid])
                row = [self.sums.get(corrid, 0), start, end, corrid, slot]
                y = pb_utils.Tensor("y", np.array([row], np.float32))
                responses.append(pb_utils.InferenceResponse([y]))
            return responses
"""
# Sends each element of x as a response of its own, and fails at a negative one.
STREAMER = """
    import triton_python_backend_utils as pb_utils

    class TritonPythonModel:
        def execute(self, requests):
            final = pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            for request in requests:
                sender = request.get_response_sender()
                for value in pb_utils.get_input_tensor_by_name(request, "x").as_numpy().flat:
                    if value < 0:
                        error = pb_utils.TritonError("negative")
                        sender.send(pb_utils.InferenceResponse(error=error), flags=final)
                        break
                    y = pb_utils.Tensor("y", value.reshape(1, 1))
                    sender.send(pb_utils.InferenceResponse([y]))
                else:
                    sender.send(flags=final)
"""
MIRRORED_TYPES = (
    *("BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64"),
    *("FP16", "FP32", "FP64", "STRING"),
)


def tensor(kind, name, dims="-1", data_type="FP32", more=""):
    return f'{kind} {{ name: "{name}" data_type: TYPE_{data_type} dims: [{dims}] {more} }}\n'


def probe_config(settings="", dims="-1", x="", y=""):
    return (
        "max_batch_size: 8\n"
        + tensor("input", "x", dims, more=x)
        + tensor("output", "y", dims, more=y)
        + tensor("output", "info", "5", "INT32")
        + settings
    )


def step(model, inputs, outputs):
    maps = [f'input_map {{ key: "{k}" value: "{v}" }}' for k, v in inputs.items()]
    maps += [f'output_map {{ key: "{k}" value: "{v}" }}' for k, v in outputs.items()]
    return f'step {{ model_name: "{model}" model_version: -1 {" ".join(maps)} }}\n'


def ensemble_config(tensors, *steps):
    head = f'platform: "ensemble" max_batch_size: 8\n{tensors}'
    return head + "ensemble_scheduling {\n" + "".join(steps) + "}\n"


def _control(name, values):
    return (
        f'control_input {{ name: "{name}" control {{ kind: CONTROL_SEQUENCE_{name} {values} }} }}\n'
    )


_SEQUENCE_IO = tensor("input", "x", "1") + tensor("output", "y")
_LONG_IDLE = "max_sequence_idle_microseconds: 60000000\n"
_CONTROLS = (
    _control("START", "fp32_false_true: [0, 1]")
    + _control("END", "int32_false_true: [0, 7]")
    + _control("READY", "bool_false_true: [false, true]")
    + _control("CORRID", "data_type: TYPE_UINT64")
)
_SEQUENCES = f"max_batch_size: 2 {_SEQUENCE_IO} sequence_batching {{ {_LONG_IDLE} {_CONTROLS}"
# With a queue limit no batch is formed ahead, so Triton's threads cannot race over its contents.
_BATCHING = "dynamic_batching { default_queue_policy { max_queue_size: 100 } }"
_MODELS = {
    "two": (probe_config(tensor("input", "b", "4"), "4", y='label_filename: "labels"'), PROBE),
    "batcher": (probe_config(_BATCHING), PROBE),
    "patient": (
        probe_config(
            "dynamic_batching { preferred_batch_size: [4, 6] "
            "max_queue_delay_microseconds: 50000000 }"
            'model_warmup { name: "w" batch_size: 2 count: 3 '
            'inputs { key: "x" value { data_type: TYPE_FP32 dims: [2] zero_data: true } } }'
        ),
        PROBE,
    ),
    "ragged": (
        probe_config(
            tensor("input", "b", more="optional: true allow_ragged_batch: true") + _BATCHING,
            x="allow_ragged_batch: true",
        ),
        PROBE,
    ),
    "queued": (
        probe_config("""
            dynamic_batching {
              priority_levels: 3 default_priority_level: 2
              default_queue_policy {
                max_queue_size: 2 allow_timeout_override: true
                default_timeout_microseconds: 90000000
              }
            }"""),
        PROBE,
    ),
    "versioned": (
        probe_config(
            "version_policy { specific { versions: [1, 3] } }",
            "4",
            x="reshape { shape: [2, 2] }",
            y="reshape { shape: [2, 2] }",
        ),
        PROBE,
    ),
    "mirror": (
        "".join(
            tensor("input", f"in_{each}", "-1", each, "optional: true")
            + tensor("output", f"out_{each}", "-1", each)
            for each in MIRRORED_TYPES
        ),
        MIRROR,
    ),
    "direct": (_SEQUENCES + "}", SEQUENCE_SUMS),
    "oldest": (_SEQUENCES + "oldest { max_candidate_sequences: 2 } }", SEQUENCE_SUMS),
    "streamer": (
        "max_batch_size: 8 model_transaction_policy { decoupled: true }\n"
        + tensor("input", "x")
        + tensor("output", "y", "1"),
        STREAMER,
    ),
    "doubler": (
        ensemble_config(
            tensor("input", "x", "4")
            + tensor("output", "copy", "4")
            + tensor("output", "sum", "4"),
            step("versioned", {"x": "x"}, {"y": "copy"}),
            step("batcher", {"x": "x"}, {"y": "same"}),
            step("two", {"x": "same", "b": "x"}, {"y": "sum"}),
        ),
        None,
    ),
    "relay": (
        ensemble_config(
            tensor("input", "x") + tensor("output", "y"),
            step("streamer", {"x": "x"}, {"y": "each"}),
            step("batcher", {"x": "each"}, {"y": "y"}),
        ),
        None,
    ),
}
LOADED_AT_START = tuple(_MODELS)


def write_repository(repository):
    """The models above, and `spare` and `spare_ensemble` for tests to load and unload."""
    for name, (config, source) in _MODELS.items():
        write_model(repository, name, config, source)
    for version in (2, 3):
        write_model(repository, "versioned", *_MODELS["versioned"], version=version)
    Path(repository, "two/labels").write_text("ant\nbee\ncat\n")
    write_model(repository, "spare", probe_config(), PROBE)
    spare_step = step("spare", {"x": "x"}, {"y": "y"})
    tensors = tensor("input", "x") + tensor("output", "y")
    write_model(repository, "spare_ensemble", ensemble_config(tensors, spare_step))


@contextlib.contextmanager
def held(client, model):
    """Keeps a probe model busy. Yields `enqueue(arrays, ...)`, which returns once it is queued."""
    with tempfile.TemporaryDirectory() as gate:
        Path(gate, "shut").touch()
        blocker = client.start(model, {"x": floats(8, 4)}, parameters={"gate": gate})
        wait_for(Path(gate, "entered").exists)

        def pending():
            return metric(client.server, "nv_inference_pending_request_count", model=model)

        def enqueue(arrays, **options):
            before = pending()
            future = client.start(model, arrays, **options)
            wait_for(lambda: future.done() or pending() > before)
            return future

        try:
            yield enqueue
        finally:
            Path(gate, "shut").unlink()
            blocker.exception()
