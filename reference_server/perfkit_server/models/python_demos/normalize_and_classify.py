"""Normalizes images, then calls image_classifier: what Triton calls business logic scripting."""

from typing import Any

import triton_python_backend_utils as pb_utils
from normalize import normalized_images  # type: ignore[import-not-found]


def classify(request: Any) -> Any:
    answer = pb_utils.InferenceRequest(
        model_name="image_classifier",
        requested_output_names=["scores"],
        inputs=[pb_utils.Tensor("images", normalized_images(request))],
    ).exec()
    if answer.has_error():
        return pb_utils.InferenceResponse(error=answer.error())
    return pb_utils.InferenceResponse(answer.output_tensors())


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> list[Any]:
        return [classify(request) for request in requests]
