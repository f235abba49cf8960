"""Returns each input, in_NAME, as the output out_NAME."""

from typing import Any

import triton_python_backend_utils as pb_utils


def renamed(tensor: Any) -> Any:
    name = tensor.name().replace("in_", "out_", 1)
    if name == "out_bf16":  # NumPy has no such type.
        return pb_utils.Tensor.from_dlpack(name, tensor.to_dlpack())
    return pb_utils.Tensor(name, tensor.as_numpy())


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [pb_utils.InferenceResponse(list(map(renamed, r.inputs()))) for r in requests]
