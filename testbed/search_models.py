"""Python models for the tests of shrink, capacity and init. Triton and the reference server
both serve them."""

import textwrap

from testbed.triton import write_model

_SOURCE = """\
import time

import numpy as np
import triton_python_backend_utils as pb


class TritonPythonModel:
    def execute(self, requests):
        xs = [pb.get_input_tensor_by_name(each, {input!r}).as_numpy() for each in requests]
{body}
        return [
            pb.InferenceResponse(error=pb.TritonError(y))
            if isinstance(y, str)
            else pb.InferenceResponse([pb.Tensor("y", y)])
            for y in ys
        ]
"""

ENSEMBLE = """
platform: "ensemble"
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: [-1] }
output { name: "y" data_type: TYPE_FP32 dims: [-1] }
ensemble_scheduling {
  step {
    model_name: "takes_seven" model_version: -1
    input_map { key: "x" value: "x" } output_map { key: "y" value: "middle" }
  }
  step {
    model_name: "plain" model_version: -1
    input_map { key: "x" value: "middle" } output_map { key: "y" value: "y" }
  }
}
"""


def write_python_model(
    repository, name, body="ys = xs", settings="", datatype="FP32", dims="[-1]", input="x"
):
    """`body` makes `ys` from `xs`: an array, or an error's text, for each request."""
    config = f"""
        max_batch_size: 8
        input {{ name: "{input}" data_type: TYPE_{datatype} dims: {dims} }}
        output {{ name: "y" data_type: TYPE_{datatype} dims: {dims} }}
        instance_group {{ kind: KIND_CPU }}
        {settings}
    """
    indented = textwrap.indent(textwrap.dedent(body), " " * 8)
    write_model(repository, name, config, _SOURCE.format(input=input, body=indented))


def write_fixed_time_model(repository, name, service_s):
    """One request at a time, so it can never serve more than 1 / service_s a second."""
    write_python_model(repository, name, f"time.sleep({service_s})\nys = xs", dims="[8]")


def write_ensemble(repository):
    """`pipeline` declares any length, but its first step takes only 7."""
    write_python_model(repository, "plain")
    write_python_model(repository, "takes_seven", dims="[7]")
    write_model(repository, "pipeline", ENSEMBLE)
