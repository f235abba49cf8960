"""Loads a model.py, and keeps each of its instances supplied with a live process."""

import contextlib
import json
import logging
import threading
from collections.abc import Sequence
from typing import Any

from google.protobuf import json_format

from perfkit_server import cuda
from perfkit_server.backends import settings
from perfkit_server.backends.base import (
    Instance,
    InstanceSpec,
    LoadedModel,
    ModelSource,
    Stopwatch,
    unsupported,
)
from perfkit_server.backends.python.process import ModelProcess
from perfkit_server.errors import LoadError, ServerError, Status
from perfkit_server.inference import InferRequest, InferResponse
from perfkit_server.pbtxt import ModelConfig

_log = logging.getLogger(__name__)


def load(source: ModelSource) -> LoadedModel:
    config = source.config
    settings.refuse_other_optimization(config, ())
    # All other parameters are the model's own.
    if "EXECUTION_ENV_PATH" in config.parameters:
        raise LoadError(
            "parameters 'EXECUTION_ENV_PATH' is not supported by the reference server. Remove it, "
            "and install the model's packages beside perfkit."
        )
    gpu_inputs = config.parameters.get("FORCE_CPU_ONLY_INPUT_TENSORS")
    if gpu_inputs is not None and gpu_inputs.string_value.lower() != "yes":
        raise unsupported("FORCE_CPU_ONLY_INPUT_TENSORS other than 'yes'")
    model = _Model(source)
    with contextlib.ExitStack() as on_failure:
        on_failure.callback(model.close)
        model.complete_config()
        on_failure.pop_all()
    return model


class _Model(LoadedModel):
    def __init__(self, source: ModelSource) -> None:
        self.source = source
        self._path = source.model_file("model.py").absolute()
        # KIND_AUTO also becomes KIND_GPU, but says nothing of where Python code computes.
        self._asked_for_gpu = settings.asks_for_gpu(source.config)
        self._own_parameters = set(source.config.parameters)
        self._labels = settings.Labels(source.config)
        self._config_json = ""
        self._lock = threading.Lock()
        self._processes: list[ModelProcess] = []
        self._spare: ModelProcess | None = None
        self._closed = False

    @property
    def gpu_ids(self) -> Sequence[int]:
        return range(cuda.device_count())

    def complete_config(self) -> None:
        """The process that does this becomes the first instance, which saves a second import."""
        config = self.source.config
        try:
            self._spare = self._import_model()
            completed = self._spare.command("complete", _as_json(config))
            if completed is not None:
                config.CopyFrom(json_format.Parse(completed, type(config)()))
        except ServerError as error:
            raise LoadError(error.message) from error
        except json_format.ParseError as error:
            raise LoadError(f"auto_complete_config made a bad config: {error}") from error

    def create_instance(self, spec: InstanceSpec) -> Instance:
        settings.refuse_placement(spec, ("CPU", "GPU", "MODEL"))
        with self._lock:  # Taken once, so that no instance sees the labels that another added.
            self._config_json = self._config_json or _as_json(self.source.config)
        try:
            instance = _Instance(self, spec)
        except ServerError as error:
            raise LoadError(error.message) from error
        device_known = (spec.kind == "GPU" and self._asked_for_gpu) or not cuda.device_count()
        device = settings.device_label(spec) if device_known else None
        labels = {"accelerator": "Python", "device": device}
        self._labels.add(**{k: v for k, v in labels.items() if k not in self._own_parameters})
        return instance

    def start_process(self, spec: InstanceSpec) -> ModelProcess:
        with self._lock:
            process, self._spare = self._spare, None
        process = process or self._import_model()
        arguments = {
            "model_config": self._config_json,
            "model_instance_kind": spec.kind,
            "model_instance_name": spec.name,
            "model_instance_device_id": str(spec.device_id),
            "model_repository": str(self.source.folder.absolute()),
            "model_version": str(self.source.version),
            "model_name": self.source.config.name,
        }
        decoupled = self.source.config.model_transaction_policy.decoupled
        return self._prepare(process, "initialize", arguments, decoupled)

    def end_process(self, process: ModelProcess) -> None:
        process.close()
        with self._lock, contextlib.suppress(ValueError):
            self._processes.remove(process)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in list(self._processes):
            self.end_process(process)

    def _import_model(self) -> ModelProcess:
        with self._lock:
            if self._closed:
                raise ServerError("the model is being unloaded", Status.UNAVAILABLE)
            self._processes.append(process := ModelProcess(self.source))
        return self._prepare(process, "import", self._path, self.source.folder.absolute())

    def _prepare(self, process: ModelProcess, *command: object) -> ModelProcess:
        try:
            process.command(*command)
        except ServerError:
            self.end_process(process)
            raise
        return process


class _Instance(Instance):
    def __init__(self, model: _Model, spec: InstanceSpec) -> None:
        self._model, self._spec = model, spec
        self._decoupled = model.source.config.model_transaction_policy.decoupled
        self._closed = False
        self._process = model.start_process(spec)

    def execute(self, requests: Sequence[InferRequest], watch: Stopwatch) -> list[InferResponse]:
        if not self._process.alive and not self._closed:
            _log.warning("The process of '%s' has ended; starting another.", self._spec.name)
            self._model.end_process(self._process)
            self._process = self._model.start_process(self._spec)
        if self._decoupled:
            self._process.execute_decoupled(requests)
            return []
        return self._process.execute(requests)

    def close(self) -> None:
        self._closed = True
        self._model.end_process(self._process)


def _as_json(config: ModelConfig) -> str:
    return json.dumps(_as_dict(config))


def _as_dict(message: Any) -> dict[str, Any]:
    """As Triton gives it: defaults filled in, and 64-bit integers as numbers."""
    return {
        field.name: _as_value(field, getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
        if not field.has_presence or message.HasField(field.name)
    }


def _as_value(field: Any, value: Any) -> Any:
    if field.message_type and field.message_type.GetOptions().map_entry:
        entry = field.message_type.fields_by_name["value"]
        return {str(key): _as_value(entry, each) for key, each in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str):
        return [_as_value(field, each) for each in value]
    if field.message_type:
        return _as_dict(value)
    return field.enum_type.values_by_number[value].name if field.enum_type else value
