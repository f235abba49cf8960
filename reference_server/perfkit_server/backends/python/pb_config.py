"""The ModelConfig that a model's `auto_complete_config` fills in."""

import json
from collections.abc import Mapping
from typing import Any

_REQUIRED = ("name", "data_type", "dims")
_UNSET: tuple[object, ...] = (None, "TYPE_INVALID", [])


class ModelConfig:
    """Each setter raises ValueError where config.pbtxt already says otherwise."""

    def __init__(self, model_config: str) -> None:
        self._model_config: dict[str, Any] = json.loads(model_config)

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def as_dict(self) -> dict[str, Any]:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        if (configured := self._model_config["max_batch_size"]) > max_batch_size:
            raise _conflict("max_batch_size", configured, max_batch_size)
        self._model_config["max_batch_size"] = max_batch_size

    def set_dynamic_batching(self) -> None:
        for other in ("sequence_batching", "ensemble_scheduling"):
            if other in self._model_config:
                raise _conflict("the scheduler", other, "dynamic_batching")
        self._model_config.setdefault("dynamic_batching", {})

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, (*_REQUIRED, "optional"))

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, _REQUIRED)

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, bool]) -> None:
        _check_keys("the transaction policy", transaction_policy_dict, (), ("decoupled",))
        policy = self._model_config.setdefault("model_transaction_policy", {})
        _merge("the transaction policy", policy, transaction_policy_dict)

    def _add(self, role: str, tensor: Mapping[str, Any], allowed: tuple[str, ...]) -> None:
        _check_keys(f"an {role}", tensor, _REQUIRED, allowed)
        given = {**tensor, "dims": [int(size) for size in tensor["dims"]]}
        for existing in self._model_config[role]:
            if existing["name"] == given["name"]:
                _merge(f"{role} '{given['name']}'", existing, given)
                return
        self._model_config[role].append(given)


def _check_keys(
    what: str, given: Mapping[str, Any], required: tuple[str, ...], allowed: tuple[str, ...]
) -> None:
    for key in given:
        if key not in allowed:
            raise ValueError(f"{what} cannot have '{key}'. Use only: {', '.join(allowed)}.")
    for key in required:
        if key not in given:
            raise ValueError(f"{what} needs '{key}'.")


def _merge(what: str, existing: dict[str, Any], given: Mapping[str, Any]) -> None:
    for key, value in given.items():
        if existing.get(key) not in (*_UNSET, value):
            raise _conflict(f"{key} of {what}", existing[key], value)
    existing.update(given)


def _conflict(what: str, configured: object, given: object) -> ValueError:
    return ValueError(
        f"{what} is {configured} in config.pbtxt, but {given} in auto_complete_config. "
        "Make them agree."
    )
