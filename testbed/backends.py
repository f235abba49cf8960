"""Loads one model into a backend and calls it, with no server around it."""

import contextlib
import textwrap
from pathlib import Path

import numpy as np
from google.protobuf import text_format
from onnx import helper, numpy_helper, parser
from tritonclient.grpc import model_config_pb2

from perfkit_server import backends
from perfkit_server.backends.base import InstanceSpec, ModelSource, Stopwatch
from perfkit_server.inference import InferRequest
from perfkit_server.tensors import Tensor


def onnx_model(text, **weights):
    """The bytes of a model, from a graph in ONNX's text syntax and its weights as arrays."""
    graph = parser.parse_graph(text)
    graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in weights.items())
    opsets = [helper.make_opsetid("", 17)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


def parameters(**values):
    """Model parameters, as config.pbtxt text."""
    return "".join(
        f' parameters {{ key: "{key}" value {{ string_value: "{value}" }} }}'
        for key, value in values.items()
    )


def accelerators(device, **sections):
    """An `optimization` block, with the parameters of each named `cpu` or `gpu` accelerator."""
    text = ""
    for name, values in sections.items():
        pairs = " ".join(f'parameters {{ key: "{k}" value: "{v}" }}' for k, v in values.items())
        text += f'{device}_execution_accelerator {{ name: "{name}" {pairs} }} '
    return f" optimization {{ execution_accelerators {{ {text}}} }}"


def accelerator(name, device="gpu", **values):
    return accelerators(device, **{name: values})


def model_source(repository, backend, files, config="", call_model=None, **more):
    """`files` maps names in the version folder to their bytes or text."""
    for name, content in files.items():
        path = Path(repository, "m/1", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(textwrap.dedent(content).encode() if isinstance(content, str) else content)
    parsed = text_format.Parse(config, model_config_pb2.ModelConfig(name="m", backend=backend))
    return ModelSource(parsed, Path(repository), 1, call_model, **more)


class Runner:
    def __init__(self, source, model, instance):
        self.config, self.model, self.instance = source.config, model, instance

    @property
    def labels(self):
        return {key: value.string_value for key, value in self.config.parameters.items()}

    def request(self, inputs, **fields):
        tensors = {name: Tensor.from_numpy(name, np.asarray(v)) for name, v in inputs.items()}
        rows = next(iter(tensors.values())).shape[0] if self.config.max_batch_size else 1
        fields.setdefault("outputs", [output.name for output in self.config.output])
        return InferRequest("m", tensors, rows=rows, **fields)

    def execute(self, *requests):
        return self.instance.execute(requests, Stopwatch())

    def infer(self, **inputs):
        (response,) = self.execute(self.request(inputs))
        return arrays_of(response)


def arrays_of(response):
    if response.error:
        raise response.error
    return {tensor.name: tensor.to_numpy() for tensor in response.outputs}


@contextlib.contextmanager
def running(source, kind="CPU", profiles=()):
    with contextlib.closing(backends.load(source)) as model:
        if not source.config.instance_group:
            source.config.instance_group.add(kind=f"KIND_{kind}", count=1)
        spec = InstanceSpec("m_0_0", kind, profiles=profiles)
        with contextlib.closing(model.create_instance(spec)) as instance:
            yield Runner(source, model, instance)
