"""Loads a TensorRT model: one engine for each GPU, shared by the instances on that GPU."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from perfkit_server import cuda
from perfkit_server.backends import settings
from perfkit_server.backends.base import Instance, InstanceSpec, LoadedModel, ModelSource
from perfkit_server.backends.onnx_file import read_onnx_file
from perfkit_server.backends.signature import Signature, complete_config
from perfkit_server.backends.tensorrt import plans, profiles
from perfkit_server.backends.tensorrt.build import Recipe, cached_plan
from perfkit_server.backends.tensorrt.instance import EngineInstance
from perfkit_server.backends.tensorrt.library import Library, open_library
from perfkit_server.backends.tensorrt.profiles import Shape
from perfkit_server.errors import LoadError
from perfkit_server.pbtxt import ModelConfig

_log = logging.getLogger(__name__)

_BUILD_PARAMETERS = ("precision_mode", "max_workspace_size_bytes", *profiles.SHAPE_PARAMETERS)


def load(source: ModelSource) -> LoadedModel:
    config = source.config
    settings.refuse_other_optimization(config, ())
    if config.max_batch_size and any(t.is_shape_tensor for t in (*config.input, *config.output)):
        raise LoadError("is_shape_tensor is not supported with batching. Set max_batch_size to 0.")
    folder = source.version_folder
    only_onnx = (folder / "model.onnx").exists() and not (folder / "model.plan").exists()
    path = source.model_file("model.onnx" if only_onnx else "model.plan")
    with _cuda_errors():
        return _from_onnx(source, path) if path.suffix == ".onnx" else _from_plan(source, path)


def _from_plan(source: ModelSource, path: Path) -> "_Model":
    config = source.config
    parameters = source.parameters(["version_compatible", *settings.LABELS])
    compatible = settings.boolean(parameters, "version_compatible")
    header = plans.check_plan_file(path)
    library = open_library()
    if not compatible:
        plans.check_version(path, header, library)
    model = _Model(config, library, path, host_code_allowed=compatible)
    groups = config.instance_group
    engine = model.engine_on(next((gpu for group in groups for gpu in group.gpus), 0))
    signature = plans.engine_signature(engine)
    named = [name for group in groups for name in group.profile]
    usable = model.usable_profiles(profiles.engine_profiles(engine, signature.inputs), named)
    complete_config(config, _as_configured(config, signature), profiles.largest_batch(usable))
    return model


def _from_onnx(source: ModelSource, path: Path) -> "_Model":
    config = source.config
    parameters = source.parameters([*_BUILD_PARAMETERS, *settings.LABELS])
    file = read_onnx_file(source.repository, path)
    complete_config(config, file.signature)
    precision = file.precision
    if "precision_mode" in parameters:
        precision = settings.choice(parameters, "precision_mode", ("FP32", "FP16"), "")
    if file.precision not in (None, "FP32", precision):
        raise LoadError(
            f"precision_mode is {precision}, but the model's weights are {file.precision}, and "
            "TensorRT follows those. Remove precision_mode."
        )
    recipe = Recipe(
        file,
        profiles.profiles_to_build(config, parameters, file.signature.inputs),
        to_fp16=precision == "FP16" and file.precision != "FP16",
        workspace_bytes=settings.integer(parameters, "max_workspace_size_bytes"),
    )
    _check_batch_fits(config, dict(enumerate(recipe.profiles)))
    known = recipe.to_fp16 or file.precision is not None
    return _Model(config, open_library(), recipe, precision=precision if known else None)


class _Model(LoadedModel):
    def __init__(
        self,
        config: ModelConfig,
        library: Library,
        origin: Path | Recipe,
        precision: str | None = None,  # A plan does not say what it computes in.
        host_code_allowed: bool = False,
    ) -> None:
        if not cuda.device_count():
            raise LoadError(
                "TensorRT needs a GPU, but CUDA finds none. Check `nvidia-smi` and "
                "CUDA_VISIBLE_DEVICES, or run the ONNX model on the onnxruntime backend."
            )
        self._config, self._library, self._origin = config, library, origin
        self._precision, self._host_code_allowed = precision, host_code_allowed
        self._labels = settings.Labels(config)
        self._lock = threading.Lock()
        self._engines: dict[int, Any] = {}
        self._runtimes: list[Any] = []  # Each must outlive its engine.

    @property
    def gpu_ids(self) -> Sequence[int]:
        return range(cuda.device_count())

    def engine_on(self, device: int) -> Any:
        """Also makes `device` the calling thread's current one."""
        cuda.set_device(device)
        with self._lock:
            if device not in self._engines:
                self._runtimes.append(runtime := self._library.create(self._library.trt.Runtime))
                runtime.engine_host_code_allowed = self._host_code_allowed
                self._engines[device] = self._open_engine(runtime, device)
            return self._engines[device]

    def _open_engine(self, runtime: Any, device: int) -> Any:
        library, origin = self._library, self._origin
        if isinstance(origin, Path):
            return plans.deserialize(library, runtime, origin)
        gpu_name = cuda.device_name(device)
        path = cached_plan(library, origin, gpu_name)
        try:
            return plans.deserialize(library, runtime, path)
        except LoadError as error:
            _log.warning("The cached engine is unusable, and will be built again: %s", error)
        return plans.deserialize(library, runtime, cached_plan(library, origin, gpu_name, True))

    def usable_profiles(
        self, available: Sequence[profiles.Profile], named: Collection[str]
    ) -> dict[int, profiles.Profile]:
        """With none named: the first of a plan's, as in Triton, or all that the config built."""
        numbers = [str(index) for index in range(len(available))]
        for name in named:
            if name not in numbers:
                raise LoadError(f"the engine has no profile '{name}'. Use: {', '.join(numbers)}.")
        default = numbers if isinstance(self._origin, Recipe) else numbers[:1]
        return {int(name): available[int(name)] for name in named or default}

    def create_instance(self, spec: InstanceSpec) -> Instance:
        settings.refuse_placement(spec, ["GPU"], profiles=True)
        with _cuda_errors():
            engine = self.engine_on(spec.device_id)
            signature = plans.engine_signature(engine)
            # Building may have changed a type.
            complete_config(self._config, _with_dims(signature, lambda dims: None))
            available = profiles.engine_profiles(engine, signature.inputs)
            usable = self.usable_profiles(available, spec.profiles)
            _check_batch_fits(self._config, usable)
            device = settings.device_label(spec)
            self._labels.add(precision=self._precision, accelerator="TensorRT", device=device)
            return EngineInstance(
                self._config, self._library, engine, signature, usable, spec.device_id
            )

    def close(self) -> None:
        self._engines.clear()
        self._runtimes.clear()


def _as_configured(config: ModelConfig, signature: Signature) -> Signature:
    """An engine fixed at one row can serve a config whose batches have at most one."""
    if config.max_batch_size != 1:
        return signature
    return _with_dims(signature, lambda dims: (-1, *dims[1:]) if dims[:1] == (1,) else dims)


def _with_dims(signature: Signature, change: Callable[[Shape], Shape | None]) -> Signature:
    inputs, outputs = (
        [dataclasses.replace(each, dims=change(each.dims or ())) for each in side]
        for side in (signature.inputs, signature.outputs)
    )
    return Signature(inputs, outputs)


def _check_batch_fits(config: ModelConfig, usable: dict[int, profiles.Profile]) -> None:
    if config.max_batch_size > (largest := max(profiles.largest_batch(usable), 1)):
        raise LoadError(
            f"max_batch_size is {config.max_batch_size}, but the profiles in use "
            f"({', '.join(map(str, usable))}) take at most {largest}. Lower it, name more profiles "
            "in instance_group, or build the engine with larger shapes."
        )


@contextlib.contextmanager
def _cuda_errors() -> Iterator[None]:
    try:
        yield
    except cuda.CudaError as error:
        raise LoadError(str(error)) from error
