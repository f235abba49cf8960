"""Reads a config's runtime settings, and records in it what the model really runs on."""

import difflib
import threading
from collections.abc import Collection, Mapping

from perfkit_server import cuda
from perfkit_server.backends.base import InstanceSpec, refuse_other_fields, unsupported
from perfkit_server.errors import LoadError
from perfkit_server.pbtxt import ModelConfig

# The `parameters` that describe a model to its clients, and change nothing about how it runs.
LABELS = ("display_name", "precision", "accelerator", "device")
# On by default in Triton, so any config read back from a server has them. They only choose how
# Triton stages its own copies.
PINNED_MEMORY = ("input_pinned_memory", "output_pinned_memory")

_BOOLEANS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


class Labels:
    """Writes labels into a config as its instances start. Where those differ, all are named."""

    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._values: dict[str, set[str]] = {}
        self._lock = threading.Lock()

    def add(self, **labels: str | None) -> None:
        with self._lock:
            for key, value in labels.items():
                if value is not None:
                    self._values.setdefault(key, set()).add(value)
                    joined = " + ".join(sorted(self._values[key]))
                    self._config.parameters[key].string_value = joined


def device_label(spec: InstanceSpec) -> str:
    return cuda.device_name(spec.device_id) if spec.kind == "GPU" else "CPU"


def asks_for_gpu(config: ModelConfig) -> bool:
    return any(group.kind == group.KIND_GPU for group in config.instance_group)


def refuse_placement(spec: InstanceSpec, kinds: Collection[str], profiles: bool = False) -> None:
    if spec.kind not in kinds:
        choices = " or ".join(f"KIND_{kind}" for kind in kinds)
        raise LoadError(f"this backend cannot run as KIND_{spec.kind}. Use {choices}.")
    if spec.profiles and not profiles:
        raise unsupported("instance_group.profile, outside the tensorrt backend,")


def accelerators(
    config: ModelConfig, device: str, supported: Collection[str]
) -> dict[str, dict[str, str]]:
    """The parameters of each `cpu` or `gpu` execution accelerator, by its name."""
    field = f"{device}_execution_accelerator"
    found: dict[str, dict[str, str]] = {}
    for each in getattr(config.optimization.execution_accelerators, field):
        if each.name not in supported:
            raise LoadError(
                f"{field} '{each.name}' is not supported. {_hint(each.name, supported)}"
            )
        if each.name in found:
            raise LoadError(f"{field} '{each.name}' is given twice. Keep one.")
        found[each.name] = dict(each.parameters)
    return found


def refuse_idle_gpu_accelerator(config: ModelConfig) -> None:
    """Call it once the instance groups are complete."""
    named = config.optimization.execution_accelerators.gpu_execution_accelerator
    if named and not asks_for_gpu(config):
        raise LoadError(
            "gpu_execution_accelerator would do nothing, as every instance is KIND_CPU. "
            "Remove one or the other."
        )


def refuse_other_optimization(config: ModelConfig, supported: Collection[str]) -> None:
    refuse_other_fields(config.optimization, [*supported, *PINNED_MEMORY], "optimization")


def refuse_other_keys(
    values: Mapping[str, str], supported: Collection[str], where: str, noun: str = "parameter"
) -> None:
    for key in sorted(values):
        if key not in supported:
            raise LoadError(f"{where} {noun} '{key}' is not supported. {_hint(key, supported)}")


def integer(values: Mapping[str, str], key: str, default: int = 0) -> int:
    text = values.get(key, str(default)).strip()
    if not (text.isascii() and text.isdigit() and len(text) <= 20):
        raise LoadError(f"{key} is '{values[key]}'. Give a whole number, 0 or more.")
    return int(text)


def boolean(values: Mapping[str, str], key: str, default: bool = False) -> bool:
    return _BOOLEANS[choice(values, key, _BOOLEANS, str(default).lower())]


def choice(values: Mapping[str, str], key: str, choices: Collection[str], default: str) -> str:
    """The chosen one as `choices` spells it, whatever letter case the user gave."""
    given = values.get(key, default)
    for each in choices:
        if each.lower() == given.strip().lower():
            return each
    raise LoadError(f"{key} is '{given}'. Use one of: {', '.join(choices)}.")


def _hint(word: str, choices: Collection[str]) -> str:
    if near := difflib.get_close_matches(word, choices, n=1, cutoff=0.8):
        return f"Did you mean '{near[0]}'?"
    return f"Use one of: {', '.join(choices)}." if choices else "Remove it from config.pbtxt."
