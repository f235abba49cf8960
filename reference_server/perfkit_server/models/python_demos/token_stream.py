"""Streams one token for each element of the prompt. A token depends on the whole prompt."""

import time
import zlib
from typing import Any

import numpy as np
import triton_python_backend_utils as pb_utils

TOKEN_INTERVAL_S = 0.001


class TritonPythonModel:
    def execute(self, requests: list[Any]) -> None:
        for request in requests:
            sender = request.get_response_sender()
            prompt = pb_utils.get_input_tensor_by_name(request, "prompt").as_numpy()
            random = np.random.default_rng(zlib.crc32(prompt.tobytes()))
            for token in random.integers(0, 2**31, (prompt.size, 1), np.int32):
                if sender.is_cancelled():
                    break
                time.sleep(TOKEN_INTERVAL_S)
                sender.send(pb_utils.InferenceResponse([pb_utils.Tensor("token", token)]))
            sender.send(flags=pb_utils.TRITONSERVER_RESPONSE_COMPLETE_FINAL)
