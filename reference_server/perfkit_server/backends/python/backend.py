"""Loads a model.py."""

import contextlib
from collections.abc import Sequence

from google.protobuf import json_format

from perfkit_server import cuda
from perfkit_server.backends import settings
from perfkit_server.backends.base import (
    Instance,
    InstanceSpec,
    LoadedModel,
    ModelSource,
    unsupported,
)
from perfkit_server.backends.python.host import Host
from perfkit_server.errors import LoadError, ServerError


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
        self._config = config = source.config
        self._host = Host(source, source.model_file("model.py").absolute(), {})
        # KIND_AUTO also becomes KIND_GPU, but says nothing of where Python code computes.
        self._asked_for_gpu = settings.asks_for_gpu(config)
        self._own_parameters = set(config.parameters)
        self._labels = settings.Labels(config)

    @property
    def gpu_ids(self) -> Sequence[int]:
        return range(cuda.device_count())

    def complete_config(self) -> None:
        try:
            if (completed := self._host.completed_config_json()) is not None:
                self._config.CopyFrom(json_format.Parse(completed, type(self._config)()))
        except ServerError as error:
            raise LoadError(error.message) from error
        except json_format.ParseError as error:
            raise LoadError(f"auto_complete_config made a bad config: {error}") from error

    def create_instance(self, spec: InstanceSpec) -> Instance:
        settings.refuse_placement(spec, ("CPU", "GPU", "MODEL"))
        try:
            instance = self._host.start_instance(spec)
        except ServerError as error:
            raise LoadError(error.message) from error
        device_known = (spec.kind == "GPU" and self._asked_for_gpu) or not cuda.device_count()
        device = settings.device_label(spec) if device_known else None
        labels = {"accelerator": "Python", "device": device}
        self._labels.add(**{k: v for k, v in labels.items() if k not in self._own_parameters})
        return instance

    def close(self) -> None:
        self._host.close()
