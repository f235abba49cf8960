"""Adds up the inputs of a sequence. The server keeps the sum between requests."""

from typing import Any

import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        responses = []
        for request in requests:
            before = pb_utils.get_input_tensor_by_name(request, "sum_before").as_numpy()
            x = pb_utils.get_input_tensor_by_name(request, "x").as_numpy()
            responses.append(pb_utils.InferenceResponse([pb_utils.Tensor("sum", before + x)]))
        return responses
