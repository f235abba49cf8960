"""The backends inside the whole server, and the Python one beside real Triton's."""

import json
import queue
import subprocess

import numpy as np
import pytest
import tritonclient.grpc as client
from tritonclient.utils import InferenceServerException

from testbed import reference, triton
from testbed.backends import onnx_model
from testbed.gpu_double import make_plan

TENSORS = """
    input { name: "x" data_type: TYPE_FP32 dims: -1 }
    output { name: "y" data_type: TYPE_STRING dims: 1 }
    instance_group { kind: KIND_CPU }
"""
# Answers with the value of the expression in the request's `code` parameter.
EVALUATE = """
    import json, os, time
    import numpy as np
    import triton_python_backend_utils as pb

    def attempt(action):
        try:
            return action()
        except Exception as error:
            return type(error).__name__

    def call(model, x, **more):
        return pb.InferenceRequest(model_name=model, inputs=[x], requested_output_names=[], **more)

    def fail():
        raise ValueError("boom")

    class TritonPythonModel:
        def initialize(self, args):
            self.args = args

        def execute(self, requests):
            r = requests[0]
            scope = globals() | {"r": r, "x": r.inputs()[0], "args": self.args}
            text = repr(eval(json.loads(r.parameters())["code"], scope))
            return [pb.InferenceResponse([pb.Tensor("y", np.array([text], object))])]
"""
EACH = """
    import numpy as np
    import triton_python_backend_utils as pb

    class TritonPythonModel:
        def execute(self, requests):
            sender = requests[0].get_response_sender()
            for value in requests[0].inputs()[0].as_numpy():
                sender.send(pb.InferenceResponse([pb.Tensor("y", np.array([value], object))]))
            sender.send(flags=pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
"""
# None gives from_dlpack a temporary NumPy array, which crashes Triton 2.51's process.
EXPRESSIONS = [
    "sorted(args), [args[k] for k in sorted(args) if k != 'model_config']",
    "[(k, json.loads(args['model_config'])[k]) for k in ('max_batch_size', 'name')]",
    "sorted(json.loads(args['model_config'])['input'][0].items())[:3]",
    "pb.get_model_dir(), __name__",
    "x.name(), x.shape(), x.is_cpu(), x.as_numpy().flags.writeable, x.as_numpy().tolist()",
    "r.request_id(), r.correlation_id(), r.flags(), r.timeout(), r.requested_output_names()",
    "r.is_cancelled(), r.parameters(), r.trace().get_context()",
    "np.from_dlpack(x).tolist(), pb.Tensor.from_dlpack('t', x.to_dlpack()).shape()",
    "pb.Tensor('t', np.arange(6).reshape(2, 3).T).as_numpy().flags.c_contiguous",
    "[attempt(lambda: pb.Tensor('t', a).name()) for a in ([1], np.array(['a']), np.array([b'a']))]",
    "attempt(lambda: pb.Tensor('', np.ones(1))), attempt(lambda: pb.InferenceResponse([None]))",
    "attempt(lambda: pb.Tensor('t', np.array([b'a'], object)).to_dlpack())",
    "pb.TritonError('m').message(), int(pb.TritonError('m').code()), int(pb.TritonError.CANCELLED)",
    "sorted(pb.TRITON_STRING_TO_NUMPY.items()), pb.triton_to_numpy_type(14)",
    "[np.dtype(pb.triton_to_numpy_type(n)).name for n in range(1, 14)]",
    "[pb.numpy_to_triton_type(t) for t in (np.bool_, np.float16, np.bytes_, np.complex64)]",
    "pb.serialize_byte_tensor(np.array([b'a', 'é', 5], object))",
    "pb.serialize_byte_tensor(np.ones(1)), pb.serialize_byte_tensor(np.ones(0))",
    "pb.deserialize_bytes_tensor(bytes([1, 0, 0, 0, 65])).tolist()",
    "[(k, int(v)) for k, v in sorted(vars(pb).items()) if k.startswith('TRITONSERVER_RE')]",
    "pb.is_model_ready('each'), pb.is_model_ready('each', '2'), pb.is_model_ready('nope')",
    "[[t.as_numpy().tolist() for t in y.output_tensors()] for y in call('each', x).exec(True)]",
    "call('each', x).exec().has_error(), call('nope', x).exec().has_error()",
    "call('other', x, correlation_id='s', parameters={'code': 'r.correlation_id()'})"
    ".exec().output_tensors()[0].as_numpy().tolist()",
]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("served") / "models"
    for name in ("evaluate", "other"):
        triton.write_model(folder, name, TENSORS, EVALUATE)
    triton.write_model(folder, "each", TENSORS + "model_transaction_policy {decoupled: true}", EACH)
    return folder


@pytest.fixture(scope="module")
def ours(repository):
    with reference.serve("--model-repository", repository) as server:
        yield server


@pytest.fixture(scope="module")
def theirs(repository):
    with triton.serve(repository) as server:
        yield server


def tensor():
    return client.InferInput("x", [2], "FP32").set_data_from_numpy(np.float32([1, 2]))


def evaluate(server, code, model="evaluate", timeout_s=60):
    with client.InferenceServerClient(server.address("grpc")) as connection:
        fields = {"request_id": "7", "parameters": {"code": code}, "client_timeout": timeout_s}
        return connection.infer(model, [tensor()], **fields).as_numpy("y")[0].decode()


@pytest.mark.interop
@pytest.mark.parametrize("code", EXPRESSIONS, ids=range(len(EXPRESSIONS)))
def test_a_python_model_sees_what_it_sees_in_triton(ours, theirs, code):
    assert evaluate(ours, code) == evaluate(theirs, code)


@pytest.mark.interop
def test_an_exception_reaches_the_client_as_in_triton(ours, theirs):
    failures = []
    for server in (ours, theirs):
        with pytest.raises(InferenceServerException) as caught:
            evaluate(server, "fail()")
        failures.append((caught.value.status(), caught.value.message().strip()))
    assert failures[0] == failures[1]


def test_decoupled_responses_reach_a_stream(ours):
    results = queue.SimpleQueue()
    with client.InferenceServerClient(ours.address("grpc")) as connection:
        connection.start_stream(lambda result, error: results.put(error or result.as_numpy("y")[0]))
        connection.async_stream_infer("each", [tensor()])
        assert [results.get(timeout=60) for _ in range(2)] == [b"1.0", b"2.0"]


def test_the_server_outlives_a_model_that_raises_crashes_and_hangs(repository):
    with reference.serve("--model-repository", repository, "--drain-seconds=0") as server:
        for code, message in [("fail()", "ValueError: boom"), ("os.abort()", "signal 6")]:
            with pytest.raises(InferenceServerException, match=message):
                evaluate(server, code)
            assert evaluate(server, "1 + 1") == "2"
        with pytest.raises(InferenceServerException, match="DEADLINE_EXCEEDED"):
            evaluate(server, "time.sleep(600)", timeout_s=0.5)
        assert evaluate(server, "1 + 1", "other") == "2"
        server.process.terminate()
        assert server.process.wait(timeout=60) == 0


def test_a_python_model_calls_an_onnx_model(tmp_path):
    triton.write_model(tmp_path, "evaluate", TENSORS, EVALUATE)
    model = onnx_model("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    (triton.write_model(tmp_path, "negate", "") / "1/model.onnx").write_bytes(model)
    with reference.serve("--model-repository", tmp_path) as server:
        code = "call('negate', x).exec().output_tensors()[0].as_numpy().tolist()"
        assert json.loads(evaluate(server, code)) == [-1, -2]


def test_the_server_exits_with_a_backends_reason(tmp_path):
    plan = make_plan("10.3.0.26", b"engine")[:-1]
    (triton.write_model(tmp_path, "detector", "") / "1/model.plan").write_bytes(plan)
    command = [*reference.COMMAND, *reference.ANY_PORTS, "--model-repository", tmp_path]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert ended.returncode != 0
    assert "detector" in ended.stderr and "model.plan is cut short" in ended.stderr
    assert "Traceback" not in ended.stderr
