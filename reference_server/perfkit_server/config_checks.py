"""Refuses a config that is unsound, or that asks for something this server would not do."""

import math
from collections.abc import Mapping
from typing import Any

from perfkit_server.backends.base import refuse_other_fields, unsupported
from perfkit_server.config import is_ensemble
from perfkit_server.errors import LoadError
from perfkit_server.pbtxt import ModelConfig
from perfkit_server.scheduling.ensemble import steps_needed, steps_of
from perfkit_server.tensors import NUMPY_TYPES, datatype_of, shape_text

# Listing what is supported means that a setting from a newer Triton is refused, not ignored.
_ANY_MODEL = {
    *("name", "platform", "backend", "version_policy", "max_batch_size", "input", "output"),
    *("metric_tags", "parameters", "model_transaction_policy", "response_cache"),
}
_WITH_BACKEND = _ANY_MODEL | {
    *("batch_input", "batch_output", "optimization", "dynamic_batching", "sequence_batching"),
    *("instance_group", "default_model_filename", "model_warmup"),
}
_TENSOR = {"name", "data_type", "dims", "reshape", "is_shape_tensor"}
_DYNAMIC_BATCHING = {
    *("preferred_batch_size", "max_queue_delay_microseconds", "preserve_ordering"),
    *("priority_levels", "default_priority_level", "default_queue_policy", "priority_queue_policy"),
}
_SEQUENCE_BATCHING = {
    "direct",
    "oldest",
    "max_sequence_idle_microseconds",
    "control_input",
    "state",
}
_STATE = {"input_name", "output_name", "data_type", "dims", "initial_state"}


def refuse_unsupported(config: ModelConfig) -> None:
    """`optimization` and `parameters` are left to the backend."""
    supported = _ANY_MODEL | {"ensemble_scheduling"} if is_ensemble(config) else _WITH_BACKEND
    refuse_other_fields(config, supported)
    refuse_other_fields(config.response_cache, (), "response_cache")
    refuse_other_fields(config.dynamic_batching, _DYNAMIC_BATCHING, "dynamic_batching")
    refuse_other_fields(config.sequence_batching, _SEQUENCE_BATCHING, "sequence_batching")
    refuse_other_fields(config.ensemble_scheduling, {"step"}, "ensemble_scheduling")
    for entries, fields, where in (
        (config.input, _TENSOR | {"format", "allow_ragged_batch", "optional"}, "input"),
        (config.output, _TENSOR | {"label_filename"}, "output"),
        (config.instance_group, {"name", "kind", "count", "gpus", "profile"}, "instance_group"),
        (config.sequence_batching.state, _STATE, "sequence_batching.state"),
        (
            config.ensemble_scheduling.step,
            {"model_name", "model_version", "input_map", "output_map"},
            "ensemble_scheduling.step",
        ),
    ):
        for entry in entries:
            refuse_other_fields(entry, fields, where)


def check(config: ModelConfig) -> None:
    """For a config that the backend has completed."""
    if config.max_batch_size < 0:
        raise LoadError("max_batch_size is negative. Use 0 for a model with no batch dimension.")
    for where, entries in (("input", config.input), ("output", config.output)):
        names = [entry.name for entry in entries]
        for entry in entries:
            if not entry.name or names.count(entry.name) > 1:
                raise LoadError(f"each {where} needs a name of its own; found '{entry.name}'.")
            _check_tensor(f"{where} '{entry.name}'", entry)
    _check_batching(config)
    _check_ragged(config)
    if config.model_transaction_policy.decoupled:
        sequences = config.sequence_batching
        if config.dynamic_batching.preserve_ordering or sequences.oldest.preserve_ordering:
            raise unsupported("preserve_ordering in a decoupled model")
        if sequences.state:
            raise unsupported("sequence_batching.state in a decoupled model")


def _check_tensor(where: str, entry: Any) -> None:
    if datatype_of(entry.data_type) not in NUMPY_TYPES:
        raise LoadError(f"{where} needs a data_type, such as TYPE_FP32.")
    if not entry.dims:
        raise LoadError(f"{where} needs dims. For a scalar, use dims: [1] and reshape {{}}.")
    dims, reshape = list(entry.dims), list(entry.reshape.shape)
    if any(dim < 1 and dim != -1 for dim in dims + reshape):
        raise LoadError(f"{where} has dims {shape_text(dims + reshape)}. Each is -1 or above 0.")
    same_size = math.prod(dims) == math.prod(reshape) and dims.count(-1) == reshape.count(-1)
    if entry.HasField("reshape") and not same_size:
        raise LoadError(
            f"{where} has dims {shape_text(dims)} and reshape {shape_text(reshape)}. "
            "They must hold the same number of elements."
        )


def _check_batching(config: ModelConfig) -> None:
    batching = config.dynamic_batching
    for size in (
        *batching.preferred_batch_size,
        *config.sequence_batching.oldest.preferred_batch_size,
    ):
        if not 0 < size <= config.max_batch_size:
            raise LoadError(
                f"preferred_batch_size {size} must be from 1 to max_batch_size, "
                f"which is {config.max_batch_size}."
            )
    levels = batching.priority_levels
    if not min(levels, 1) <= batching.default_priority_level <= levels:
        raise LoadError(f"default_priority_level must be from 1 to priority_levels ({levels}).")
    for level in batching.priority_queue_policy:
        if not 1 <= level <= levels:
            raise LoadError(f"priority_queue_policy names level {level}, of {levels} levels.")
    if not 0 <= config.sequence_batching.direct.minimum_slot_utilization <= 1:
        raise LoadError("minimum_slot_utilization must be from 0 to 1.")
    if config.sequence_batching.oldest.max_candidate_sequences < 0:
        raise LoadError("max_candidate_sequences is negative.")


def _check_ragged(config: ModelConfig) -> None:
    required = {entry.name for entry in config.input if not entry.optional}
    for where, entries in (
        ("batch_input", config.batch_input),
        ("batch_output", config.batch_output),
    ):
        for entry in entries:
            if len(entry.source_input) != 1 or entry.source_input[0] not in required:
                raise LoadError(f"{where} needs one source_input, naming a required input.")
    for entry in config.batch_input:
        if datatype_of(entry.data_type) not in ("INT32", "FP32"):
            raise LoadError("batch_input needs data_type TYPE_INT32 or TYPE_FP32.")


def check_ensemble(config: ModelConfig, members: Mapping[tuple[str, int], ModelConfig]) -> None:
    """`members` has the config of each step's model and version."""
    steps = steps_of(config)
    # What is known of each of the ensemble's tensors: its type, and who said so.
    types = {e.name: (e.data_type, "the ensemble") for e in (*config.input, *config.output)}
    made = [entry.name for entry in config.input]
    for step in steps:
        member = members[step.model, step.version]
        _check_member(config, member, step.inputs)
        for mapping, entries in ((step.inputs, member.input), (step.outputs, member.output)):
            own_types = {entry.name: entry.data_type for entry in entries}
            for own, shared in mapping.items():
                if own not in own_types:
                    raise LoadError(f"step '{step.model}' maps '{own}', which that model lacks.")
                known, source = types.setdefault(shared, (own_types[own], f"'{step.model}'"))
                if known != own_types[own]:
                    raise LoadError(
                        f"tensor '{shared}' is {datatype_of(known)} in {source}, "
                        f"but {datatype_of(own_types[own])} in '{step.model}'."
                    )
        made += step.outputs.values()
    for name in made:
        if made.count(name) > 1:
            raise LoadError(f"tensor '{name}' has more than one source. Rename one.")
    _check_flow(config)


def _check_member(ensemble: ModelConfig, member: ModelConfig, inputs: Mapping[str, str]) -> None:
    for entry in member.input:
        if not entry.optional and entry.name not in inputs:
            raise LoadError(f"step '{member.name}' has no input_map for '{entry.name}'.")
    if 0 < member.max_batch_size < ensemble.max_batch_size:
        raise LoadError(
            f"max_batch_size is {ensemble.max_batch_size}, but step '{member.name}' takes at "
            f"most {member.max_batch_size}."
        )
    if member.model_transaction_policy.decoupled:
        ensemble.model_transaction_policy.decoupled = True


def _check_flow(config: ModelConfig) -> None:
    outputs = [entry.name for entry in config.output]
    waiting = steps_needed(steps_of(config), outputs)
    known = {entry.name for entry in config.input}
    while runnable := [step for step in waiting if known.issuperset(step.inputs.values())]:
        known.update(name for step in runnable for name in step.outputs.values())
        waiting = [step for step in waiting if step not in runnable]
    for name in [*(name for step in waiting for name in step.inputs.values()), *outputs]:
        if name not in known:
            raise LoadError(
                f"tensor '{name}' is never made: no step gives it, or the steps form a cycle."
            )
