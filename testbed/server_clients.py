"""One way to call a server with the stock tritonclient, whichever protocol it speaks."""

import contextlib
import http.client
import json
import queue
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tritonclient.grpc
import tritonclient.http
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

PROTOCOLS = ("http", "grpc")
WAIT_S = 60
_HTTP_STATUS_NAMES = {
    "400": "INVALID_ARGUMENT",
    "404": "NOT_FOUND",
    "413": "RESOURCE_EXHAUSTED",
    "500": "INTERNAL",
    "501": "UNIMPLEMENTED",
    "503": "UNAVAILABLE",
}
_BACKGROUND = ThreadPoolExecutor(32)


def wait_for(condition):
    deadline = time.monotonic() + WAIT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


def floats(*shape, start=0):
    return np.arange(start, start + np.prod(shape), dtype=np.float32).reshape(shape)


def refusal(call, *arguments, **options):
    """The status, by its gRPC name, and the message with which a call fails."""
    try:
        call(*arguments, **options)
    except InferenceServerException as error:
        status = error.status().removeprefix("StatusCode.")
        return _HTTP_STATUS_NAMES.get(status, status), error.message()
    raise AssertionError("the call succeeded")


def plain_http(server, method, path, body=None, headers=(), service="http"):
    """The status, the headers and the body."""
    connection = http.client.HTTPConnection(server.address(service), timeout=WAIT_S)
    with contextlib.closing(connection):
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method, path, body, dict(headers))
        reply = connection.getresponse()
        return reply.status, reply.headers, reply.read()


def metric(server, name, **labels):
    """The sum of the samples that have these labels, or None if there are none."""
    text = plain_http(server, "GET", "/metrics", service="metrics")[2].decode()
    values = [
        sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name in (name, f"{name}_total") and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None


class Client:
    def __init__(self, server, protocol):
        self.server, self.protocol = server, protocol
        self.api = getattr(tritonclient, protocol)
        self.stock = self.api.InferenceServerClient(server.address(protocol))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stock.close()

    def inputs(self, arrays):
        return [
            self.api.InferInput(
                name, list(array.shape), np_to_triton_dtype(array.dtype)
            ).set_data_from_numpy(array)
            for name, array in arrays.items()
        ]

    def infer(self, model, arrays, outputs=None, **options):
        """`arrays` may be a list of InferInput, and `outputs` may hold names."""
        inputs = self.inputs(arrays) if isinstance(arrays, dict) else arrays
        if outputs:
            outputs = [
                self.api.InferRequestedOutput(o) if isinstance(o, str) else o for o in outputs
            ]
        return self.stock.infer(model, inputs, outputs=outputs, **options)

    def start(self, *arguments, **options):
        """`infer` on a connection of its own. Returns a future."""

        def run():
            with Client(self.server, self.protocol) as client:
                result = client.infer(*arguments, **options)
                client.header(result)  # The HTTP client reads lazily.
                return result

        return _BACKGROUND.submit(run)

    def header(self, result):
        return result.get_response(**({"as_json": True} if self.protocol == "grpc" else {}))

    def ask(self, method, *arguments):
        """A control call's answer as JSON. gRPC's leaves out zeros and quotes 64-bit integers."""
        options = {"as_json": True} if self.protocol == "grpc" else {}
        return getattr(self.stock, method)(*arguments, **options)

    @contextlib.contextmanager
    def stream(self, headers=None):
        """Yields `send(model, arrays, ...)` and `receive() -> (result, error)`."""
        replies = queue.SimpleQueue()
        self.stock.start_stream(lambda result, error: replies.put((result, error)), headers=headers)

        def send(model, arrays, **options):
            self.stock.async_stream_infer(model, self.inputs(arrays), **options)

        try:
            yield send, lambda: replies.get(timeout=WAIT_S)
        finally:
            self.stock.stop_stream(cancel_requests=True)
