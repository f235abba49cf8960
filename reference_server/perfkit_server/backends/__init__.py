"""The runtimes that execute models. Each module has `load(source) -> LoadedModel`."""

import importlib
from typing import TYPE_CHECKING

from perfkit_server.errors import LoadError

if TYPE_CHECKING:  # A Python model's process imports this package, and has no use for gRPC.
    from perfkit_server.backends.base import LoadedModel, ModelSource

# The `backend` of config.pbtxt, and the module that is imported when a model first needs it.
MODULES = {
    "onnxruntime": "onnxruntime",
    "tensorrt": "tensorrt.backend",
    "python": "python.backend",
    "paddle": "paddle.backend",
}
# For a config with no `backend`: what its `platform`, or else a file in its version folder, means.
PLATFORMS = {"onnxruntime_onnx": "onnxruntime", "tensorrt_plan": "tensorrt"}
MODEL_FILES = {
    "model.onnx": "onnxruntime",
    "model.plan": "tensorrt",
    "model.py": "python",
    "model.pdmodel": "paddle",
}


def load(source: "ModelSource") -> "LoadedModel":
    backend = source.config.backend
    if backend not in MODULES:
        raise LoadError(f"backend '{backend}' is not supported. Use one of: {', '.join(MODULES)}.")
    model: LoadedModel = importlib.import_module(f"{__name__}.{MODULES[backend]}").load(source)
    return model
