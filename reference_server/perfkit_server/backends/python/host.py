"""Keeps each instance of a Python model supplied with a live process."""

import contextlib
import json
import logging
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path

from perfkit_server.backends.base import (
    Instance,
    InstanceSpec,
    ModelSource,
    RemoteInstance,
    Stopwatch,
)
from perfkit_server.backends.python.process import ModelProcess
from perfkit_server.config import as_json
from perfkit_server.errors import ServerError, Status
from perfkit_server.inference import InferRequest, InferResponse

_log = logging.getLogger(__name__)


class Host:
    """Runs the TritonPythonModel in `path`. Its methods raise ServerError if that fails."""

    def __init__(self, source: ModelSource, path: Path, more_arguments: Mapping[str, str]) -> None:
        self._source, self._path, self._more_arguments = source, path, more_arguments
        self._config_json = ""
        self._lock = threading.Lock()
        self._processes: list[ModelProcess] = []
        self._spare: ModelProcess | None = None
        self._closed = False

    @property
    def decoupled(self) -> bool:
        return bool(self._source.config.model_transaction_policy.decoupled)

    def completed_config_json(self) -> str | None:
        """The process that makes it becomes the first instance, which saves a second import."""
        self._spare = self._import_model()
        completed: str | None = self._spare.command("complete", self._current_json())
        return completed

    def start_instance(self, spec: InstanceSpec) -> Instance:
        with self._lock:  # Taken once, so that no instance sees the labels that another added.
            self._config_json = self._config_json or self._current_json()
        return (_Instance if self.decoupled else _RemoteInstance)(self, spec)

    def start_process(self, spec: InstanceSpec) -> ModelProcess:
        with self._lock:
            process, self._spare = self._spare, None
        arguments = {
            "model_config": self._config_json,
            "model_instance_kind": spec.kind,
            "model_instance_name": spec.name,
            "model_instance_device_id": str(spec.device_id),
            "model_repository": str(self._source.folder.absolute()),
            "model_version": str(self._source.version),
            "model_name": self._source.config.name,
            **self._more_arguments,
        }
        return self._prepare(
            process or self._import_model(), "initialize", arguments, self.decoupled
        )

    def end_process(self, process: ModelProcess) -> None:
        process.close()
        with self._lock, contextlib.suppress(ValueError):
            self._processes.remove(process)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for process in list(self._processes):
            self.end_process(process)

    def _current_json(self) -> str:
        return json.dumps(as_json(self._source.config))

    def _import_model(self) -> ModelProcess:
        with self._lock:
            if self._closed:
                raise ServerError("the model is being unloaded", Status.UNAVAILABLE)
            self._processes.append(process := ModelProcess(self._source))
        return self._prepare(process, "import", self._path, self._source.folder.absolute())

    def _prepare(self, process: ModelProcess, *command: object) -> ModelProcess:
        try:
            process.command(*command)
        except ServerError:
            self.end_process(process)
            raise
        return process


class _Instance(Instance):
    def __init__(self, host: Host, spec: InstanceSpec) -> None:
        self._host, self._spec = host, spec
        self._decoupled = host.decoupled
        self._closed = False
        self._process = host.start_process(spec)

    def execute(self, requests: Sequence[InferRequest], watch: Stopwatch) -> list[InferResponse]:
        if not self._process.alive and not self._closed:
            _log.warning("The process of '%s' has ended; starting another.", self._spec.name)
            self._host.end_process(self._process)
            self._process = self._host.start_process(self._spec)
        if self._decoupled:
            self._process.execute_decoupled(requests)
            return []
        return self._process.execute(requests)

    def close(self) -> None:
        self._closed = True
        self._host.end_process(self._process)


class _RemoteInstance(_Instance, RemoteInstance):
    def result_descriptor(self) -> int:
        return self._process.replies.fileno()

    def begin(self, requests: Sequence[InferRequest]) -> bool:
        return self._process.begin(requests)

    def has_whole_result(self) -> bool:
        return self._process.replies.has_short_message()

    def end(self) -> list[InferResponse]:
        return self._process.end()
