"""Stretches each image's contrast to the whole range of UINT8."""

from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils


def normalized_images(request: Any) -> Any:
    images = pb_utils.get_input_tensor_by_name(request, "images").as_numpy()
    shifted = images - images.min(axis=(1, 2, 3), keepdims=True, initial=255)
    span = shifted.max(axis=(1, 2, 3), keepdims=True, initial=1)
    return (shifted * (np.float32(255) / span)).astype(np.uint8)


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        tensors = [pb_utils.Tensor("normalized", normalized_images(each)) for each in requests]
        return [pb_utils.InferenceResponse([tensor]) for tensor in tensors]
