"""Where a network's weights come from: a seed, or a published checkpoint."""

import zlib
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from perfkit_server.errors import LoadError

Floats = NDArray[np.float32]


class Weights(Protocol):
    def __call__(
        self, name: str, shape: tuple[int, ...], *, mean: float = 0.0, spread: float = 0.0
    ) -> Floats:
        """The checkpoint's tensor `name`. `mean` and `spread` describe a seeded stand-in for it."""


def seeded_weights(
    name: str, shape: tuple[int, ...], *, mean: float = 0.0, spread: float = 0.0
) -> Floats:
    """Uniform values of that mean and standard deviation, which depend on `name` alone."""
    unit = np.random.default_rng(zlib.crc32(name.encode())).random(shape, np.float32)
    unit -= 0.5
    unit *= spread * 12**0.5
    unit += mean
    return unit


def published_weights(hub_name: str) -> Weights:
    """Downloads a checkpoint from Hugging Face, or finds it in that client's own cache."""
    try:
        from huggingface_hub import hf_hub_download
        from safetensors.numpy import load_file
    except ImportError as error:
        raise LoadError(
            f"published weights need {error.name}: run `pip install 'perfkit[weights]'`"
        ) from error
    try:
        tensors = load_file(hf_hub_download(hub_name, "model.safetensors"))
    except Exception as error:  # The client raises its HTTP library's errors too.
        raise LoadError(
            f"cannot get {hub_name} from Hugging Face: {error}. Seeded weights need no download "
            "and take the same time to run."
        ) from error

    def look_up(
        name: str, shape: tuple[int, ...], *, mean: float = 0.0, spread: float = 0.0
    ) -> Floats:
        if name not in tensors or tensors[name].shape != shape:
            raise LoadError(f"{hub_name} has no tensor {name!r} of shape {list(shape)}")
        return np.asarray(tensors[name], np.float32)

    return look_up
