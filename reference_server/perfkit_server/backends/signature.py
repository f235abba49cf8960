"""Completes a config from the tensors that its model file declares, and checks that they agree."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from perfkit_server.errors import LoadError
from perfkit_server.pbtxt import ModelConfig
from perfkit_server.tensors import CONFIG_TYPES, datatype_of, shape_text

DEFAULT_MAX_BATCH_SIZE = 4  # Triton's.


@dataclass(frozen=True)
class Declared:
    """An input or output as the model has it. None stands for what the model does not say."""

    name: str
    datatype: str | None
    dims: tuple[int, ...] | None  # The batch included; -1 where variable.
    optional: bool = False


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Declared]
    outputs: Sequence[Declared]


def complete_config(
    config: ModelConfig, signature: Signature, max_batch_size: int = DEFAULT_MAX_BATCH_SIZE
) -> None:
    """As in Triton, batching is switched on only where inputs or outputs had to be filled in."""
    if not (config.input and config.output):
        _complete_batching(config, signature, max_batch_size)
    supplied, consumed = _server_inputs(config), _state_outputs(config)
    if not config.input:
        for tensor in signature.inputs:
            if not tensor.optional and tensor.name not in supplied:
                config.input.add(name=tensor.name)
    if not config.output:
        for tensor in signature.outputs:
            if tensor.name not in consumed:
                config.output.add(name=tensor.name)

    own_layout = {each.name for each in config.input if each.allow_ragged_batch}
    own_layout |= {name for each in config.batch_output for name in each.target_name}
    for role, entries, tensors, implied in (
        ("input", config.input, signature.inputs, supplied),
        ("output", config.output, signature.outputs, consumed),
    ):
        for name in implied:
            _find(role, name, tensors)
        for entry in entries:
            tensor = _find(role, entry.name, tensors)
            batched = config.max_batch_size > 0 and not entry.is_shape_tensor
            _fill(role, entry, tensor, batched)
            _check_type(role, entry, tensor)
            if entry.name not in own_layout:
                _check_shape(role, entry, tensor, batched)
    _check_all_inputs_fed(config, signature, supplied)


def _complete_batching(config: ModelConfig, signature: Signature, max_batch_size: int) -> None:
    tensors = [each for each in (*signature.inputs, *signature.outputs) if not each.optional]
    if all(tensor.dims and tensor.dims[0] == -1 for tensor in tensors):
        config.max_batch_size = config.max_batch_size or max_batch_size
        if config.max_batch_size > 1 and not config.WhichOneof("scheduling_choice"):
            config.dynamic_batching.SetInParent()


def _server_inputs(config: ModelConfig) -> list[str]:
    """The inputs that come from the batchers and not from the client."""
    sequences = config.sequence_batching
    names = [each.name for each in sequences.control_input]
    names += [each.input_name for each in sequences.state]
    return names + [name for each in config.batch_input for name in each.target_name]


def _state_outputs(config: ModelConfig) -> list[str]:
    return [each.output_name for each in config.sequence_batching.state]


def _find(role: str, name: str, tensors: Sequence[Declared]) -> Declared:
    for tensor in tensors:
        if tensor.name == name:
            return tensor
    names = ", ".join(tensor.name for tensor in tensors)
    raise LoadError(
        f"config.pbtxt has {role} '{name}', which the model lacks. Use one of: {names}."
    )


def _fill(role: str, entry: Any, tensor: Declared, batched: bool) -> None:
    if (not entry.data_type and tensor.datatype is None) or (
        not entry.dims and tensor.dims is None
    ):
        raise LoadError(
            f"the model does not declare the type and shape of {role} '{entry.name}'. "
            "Give its data_type and dims in config.pbtxt."
        )
    if not entry.data_type and tensor.datatype is not None:
        entry.data_type = CONFIG_TYPES[tensor.datatype]
    if not entry.dims and tensor.dims is not None:
        dims = tensor.dims[batched:]
        entry.dims.extend(dims or [1])  # A config cannot have empty dims.
        if batched and not dims:
            entry.reshape.SetInParent()


def _check_type(role: str, entry: Any, tensor: Declared) -> None:
    configured = datatype_of(entry.data_type)
    if tensor.datatype not in (None, configured):
        wanted = "STRING" if tensor.datatype == "BYTES" else tensor.datatype
        raise LoadError(
            f"config.pbtxt makes {role} '{entry.name}' {configured}, but the model has "
            f"{tensor.datatype}. Set its data_type to TYPE_{wanted}."
        )


def _check_shape(role: str, entry: Any, tensor: Declared, batched: bool) -> None:
    if tensor.dims is None:
        return
    configured = [-1] * batched + list(
        entry.reshape.shape if entry.HasField("reshape") else entry.dims
    )
    if not tensor.dims and configured == [1]:  # How a scalar is written.
        return
    if len(configured) == len(tensor.dims) and all(
        own in (-1, given) for own, given in zip(tensor.dims, configured, strict=True)
    ):
        return
    if batched and tensor.dims[:1] != (-1,):
        fix = "The model's first dimension is fixed, so it cannot batch: set max_batch_size to 0."
    else:
        fix = f"Set its dims to {shape_text(tensor.dims[batched:])}."
    raise LoadError(
        f"config.pbtxt gives {role} '{entry.name}' the shape {shape_text(configured)}"
        f"{', batch included' if batched else ''}, but the model has "
        f"{shape_text(tensor.dims)}. {fix}"
    )


def _check_all_inputs_fed(config: ModelConfig, signature: Signature, supplied: list[str]) -> None:
    entries = {entry.name: entry for entry in config.input}
    for tensor in signature.inputs:
        if tensor.optional or tensor.name in supplied:
            continue
        if tensor.name not in entries:
            raise LoadError(f"the model needs input '{tensor.name}'. Add it to config.pbtxt.")
        if entries[tensor.name].optional:
            raise LoadError(
                f"the model cannot run without input '{tensor.name}'. Remove `optional` from it."
            )
