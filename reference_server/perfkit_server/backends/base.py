"""The interface between the server and a runtime.

A backend is a module with `load(source: ModelSource) -> LoadedModel`. `load` refuses the
`parameters` and `optimization` settings that it would not honour, completes `source.config` from
the model file, and raises LoadError where the two disagree. The server checks the rest of the
config afterwards, and does all queueing, batching, reshaping, warm-up and counting.

Each instance has a thread of its own, on which it is created and executes, one batch at a time.
A RemoteInstance may also be driven from the event loop, while that thread waits.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from perfkit_server.backends.batch_buffer import gather, scatter
from perfkit_server.errors import LoadError
from perfkit_server.inference import InferRequest, InferResponse
from perfkit_server.pbtxt import ModelConfig
from perfkit_server.statistics import ComputeTime
from perfkit_server.tensors import Array


@dataclass(frozen=True)
class ModelSource:
    """One version of one model."""

    config: ModelConfig  # `name` and `backend` are set; the backend may add to the rest.
    repository: Path
    version: int
    # Sends a request to another model and yields its responses, up to the final one. It blocks,
    # may be called from any thread but the event loop's, and gives errors as responses.
    call_model: Callable[[InferRequest], Iterator[InferResponse]]
    # Whether a model of this name and version (-1 for any) can take requests.
    is_ready: Callable[[str, int], bool] = lambda name, version: False

    @property
    def folder(self) -> Path:
        return self.repository / str(self.config.name)

    @property
    def version_folder(self) -> Path:
        return self.folder / str(self.version)

    def model_file(self, default_name: str) -> Path:
        """The file or folder that `default_model_filename`, or else `default_name`, names."""
        name = self.config.default_model_filename or default_name
        return inside(self.repository, self.version_folder / name)

    def parameters(self, supported: Collection[str]) -> dict[str, str]:
        """The config's `parameters`. Any but the supported ones is refused by name."""
        for key in sorted(self.config.parameters):
            if key not in supported:
                raise unsupported(f"parameters '{key}'")
        return {key: value.string_value for key, value in self.config.parameters.items()}


def inside(repository: Path, path: Path) -> Path:
    """`path`, if it exists and is in the repository once links are followed."""
    try:
        resolved = path.resolve()
        if not resolved.is_relative_to(repository.resolve()):
            raise LoadError(
                f"{path} leads outside the model repository. Put the file itself inside."
            )
        resolved.stat()
    except (OSError, RuntimeError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise LoadError(f"{path} cannot be read ({reason}). Check the path.") from error
    return path


def unsupported(setting: str) -> LoadError:
    return LoadError(
        f"{setting} is not supported by the reference server. Remove it from config.pbtxt."
    )


def refuse_other_fields(message: Any, supported: Collection[str], where: str = "") -> None:
    """Refuses, by name, any field that is set in a part of the config and is not supported."""
    for field, _ in message.ListFields():
        if field.name not in supported:
            raise unsupported(f"{where}.{field.name}" if where else field.name)


@dataclass(frozen=True)
class InstanceSpec:
    name: str  # As Triton names it: image_classifier_0_0.
    kind: str  # "CPU", "GPU", or "MODEL" where the model places itself.
    device_id: int = 0
    profiles: tuple[str, ...] = ()  # The group's TensorRT optimization profiles.


class Stopwatch:
    """Splits an execution into compute input, infer and output. The last call of each counts.

    With no calls, it is all infer.
    """

    __slots__ = ("infer_end_ns", "infer_start_ns", "start_ns")

    def __init__(self) -> None:
        self.start_ns = self.infer_start_ns = time.monotonic_ns()
        self.infer_end_ns = 0

    def inputs_ready(self) -> None:
        self.infer_start_ns = time.monotonic_ns()

    def infer_done(self) -> None:
        self.infer_end_ns = time.monotonic_ns()

    def stop(self) -> ComputeTime:
        """The server calls this."""
        end_ns = time.monotonic_ns()
        infer_end_ns = self.infer_end_ns or end_ns
        return ComputeTime(
            self.infer_start_ns - self.start_ns,
            infer_end_ns - self.infer_start_ns,
            end_ns - infer_end_ns,
        )


class Instance(ABC):
    @abstractmethod
    def execute(self, requests: Sequence[InferRequest], watch: Stopwatch) -> list[InferResponse]:
        """One response for each request, in order, holding outputs or that request's error.

        An exception fails the whole batch (a ServerError keeps its status). The server drops
        outputs that were not asked for.

        A decoupled model returns [] and answers through `request.send`, during this call or
        after it, ending each request with a final response.
        """

    def close(self) -> None:  # noqa: B027
        """Frees the instance, in bounded time.

        Normally called on the instance's thread once it is idle, but from another thread if an
        execution is stuck. A child process must be gone when this returns.
        """


class RemoteInstance(Instance):
    """Executes in another process, so `execute` has two halves with only waiting between them."""

    @abstractmethod
    def result_descriptor(self) -> int:
        """It turns readable when a result starts to come, or the process ends."""

    @abstractmethod
    def begin(self, requests: Sequence[InferRequest]) -> bool:
        """Hands over a small batch. False, with nothing done, if that needs `execute`."""

    @abstractmethod
    def has_whole_result(self) -> bool:
        """Whether `end` would return without waiting."""

    @abstractmethod
    def end(self) -> list[InferResponse]:
        """What `execute` would have returned or raised."""


class LoadedModel(ABC):
    # The CUDA devices that this model can run on. With none, KIND_AUTO means the CPU and KIND_GPU
    # is refused. Not read when the config asks only for KIND_CPU, so it may be a lazy property.
    @property
    def gpu_ids(self) -> Sequence[int]:
        return ()

    @abstractmethod
    def create_instance(self, spec: InstanceSpec) -> Instance:
        """Raises LoadError. By now `source.config` is complete, instance groups included."""

    def close(self) -> None:  # noqa: B027
        """Called after the instances have closed, and when loading fails part of the way."""


class TensorInstance(Instance):
    """For runtimes that take a whole batch as one array for each input."""

    def __init__(self, config: ModelConfig) -> None:
        self.config = config

    @abstractmethod
    def run(
        self, inputs: Mapping[str, Array], outputs: Sequence[str], watch: Stopwatch
    ) -> Mapping[str, Array]:
        """Inputs are contiguous and may be read-only. The results must not be reused buffers.

        BYTES tensors are object arrays (`bytes` in; `bytes` or `str` out), and BF16 ones have
        the type ml_dtypes.bfloat16. Use `watch` only to count copies to and from a device.
        """

    def execute(self, requests: Sequence[InferRequest], watch: Stopwatch) -> list[InferResponse]:
        inputs, errors = gather(self.config, requests)
        names = list(dict.fromkeys(name for request in requests for name in request.outputs))
        watch.inputs_ready()
        outputs = self.run(inputs, names, watch)
        if not watch.infer_end_ns:
            watch.infer_done()
        responses = scatter(self.config, requests, outputs)
        for index, error in errors.items():
            responses[index] = InferResponse(error=error)
        return responses
