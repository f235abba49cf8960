"""Short ways to write the Python-backend models that the harness is tried on."""

import textwrap

from testbed.triton import write_model

BATCHING = "dynamic_batching { max_queue_delay_microseconds: 2000 }"

_TEMPLATE = """
import time
import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def initialize(self, args):
        self.random = np.random.default_rng(0)
        self.state = {{}}
        self.calls = 0

    def execute(self, requests):
        self.calls += 1
        inputs = [{{t.name(): t.as_numpy() for t in each.inputs()}} for each in requests]
        xs = [each.get("x") for each in inputs]
        outputs = self.answer(xs, inputs, requests)
        outputs = [each if isinstance(each, dict) else {{"y": each}} for each in outputs]
        return [
            pb.InferenceResponse([pb.Tensor(n, np.ascontiguousarray(a)) for n, a in each.items()])
            for each in outputs
        ]

    def answer(self, xs, inputs, requests):
{body}
"""


def tensors(role, **specs):
    """As in tensors("input", x="FP32 [16]"). Any words after the dims are further settings."""
    entries = []
    for name, spec in specs.items():
        datatype, rest = spec.split(" ", 1)
        entries.append(f'{{ name: "{name}" data_type: TYPE_{datatype} dims: {rest} }}')
    return f"{role} [{', '.join(entries)}]\n"


def add_model(
    repository,
    name,
    body,
    inputs=None,
    outputs=None,
    settings=BATCHING,
    max_batch_size=16,
    version=1,
):
    """`body` sees `xs`, `inputs` and `requests`, and returns `y`, or a dict, for each request."""
    config = f"max_batch_size: {max_batch_size}\n{settings}\n"
    config += tensors("input", **inputs or {"x": "FP32 [16]"})
    config += tensors("output", **outputs or {"y": "FP32 [16]"})
    source = _TEMPLATE.format(body=textwrap.indent(textwrap.dedent(body), " " * 8))
    write_model(repository, name, config, source, version)
