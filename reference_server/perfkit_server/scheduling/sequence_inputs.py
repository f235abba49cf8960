"""The inputs that the sequence batcher adds to a request: control signals and implicit state."""

import math
from typing import Any

import numpy as np

from perfkit_server.backends.base import ModelSource
from perfkit_server.errors import LoadError, ServerError
from perfkit_server.inference import InferRequest
from perfkit_server.samples import file_tensor, zero_tensor
from perfkit_server.tensors import NUMPY_TYPES, Tensor, datatype_of

_FLAG_TYPES = {"int32_false_true": "INT32", "fp32_false_true": "FP32", "bool_false_true": "BOOL"}
_ID_TYPES = ("UINT64", "INT64", "UINT32", "INT32", "BYTES")


class SequenceInputs:
    def __init__(self, source: ModelSource) -> None:
        config = source.config
        self._model: str = config.name
        self._batch_shape = (1,) if config.max_batch_size else ()
        self._flags: dict[str, tuple[Tensor, Tensor]] = {}  # By kind: the false and true tensors.
        self._id_input: tuple[str, str] | None = None  # Its name and type.
        for control_input in config.sequence_batching.control_input:
            for control in control_input.control:
                self._add_control(control_input.name, control)
        states = config.sequence_batching.state
        self.initial_state = {each.input_name: self._initial(source, each) for each in states}
        self.state_input_of: dict[str, str] = {each.output_name: each.input_name for each in states}

    def check_id(self, request: InferRequest) -> None:
        if self._id_input is None:
            return
        datatype, sequence_id = self._id_input[1], request.sequence_id
        if isinstance(sequence_id, str):
            fits = datatype == "BYTES"
        else:
            fits = datatype != "BYTES" and sequence_id <= np.iinfo(NUMPY_TYPES[datatype]).max
        if not fits:
            raise ServerError(
                f"sequence batching control 'CONTROL_SEQUENCE_CORRID' of model '{self._model}' "
                f"has type {datatype}, which cannot hold the correlation ID {sequence_id!r}"
            )

    def controls(self, request: InferRequest, ready: bool) -> dict[str, Tensor]:
        values = {"START": request.sequence_start, "END": request.sequence_end, "READY": ready}
        tensors = [pair[values[kind]] for kind, pair in self._flags.items()]
        if self._id_input:
            name, datatype = self._id_input
            blank = "" if datatype == "BYTES" else 0
            tensors.append(self._scalar(name, datatype, request.sequence_id or blank))
        return {tensor.name: tensor for tensor in tensors}

    def _scalar(self, name: str, datatype: str, value: object) -> Tensor:
        shape = (*self._batch_shape, 1)
        return Tensor.from_numpy(name, np.full(shape, value, NUMPY_TYPES[datatype]))

    def _add_control(self, name: str, control: Any) -> None:
        kind = control.Kind.Name(control.kind).removeprefix("CONTROL_SEQUENCE_")
        where = f"sequence_batching.control_input '{name}'"
        if kind in self._flags or (kind == "CORRID" and self._id_input):
            raise LoadError(f"{where} repeats CONTROL_SEQUENCE_{kind}. Keep one.")
        if kind == "CORRID":
            self._id_input = name, datatype_of(control.data_type)
            if self._id_input[1] not in _ID_TYPES:
                raise LoadError(f"{where} needs a data_type: a 32- or 64-bit integer, or a string.")
            return
        given = [field for field in _FLAG_TYPES if getattr(control, field)]
        if len(given) != 1 or len(getattr(control, given[0])) != 2:
            raise LoadError(f"{where} needs two values in one of: {', '.join(_FLAG_TYPES)}.")
        false, true = (
            self._scalar(name, _FLAG_TYPES[given[0]], value) for value in getattr(control, given[0])
        )
        self._flags[kind] = false, true

    def _initial(self, source: ModelSource, state: Any) -> Tensor:
        name, datatype = state.input_name, datatype_of(state.data_type)
        if not (name and state.output_name and datatype in NUMPY_TYPES):
            raise LoadError("sequence_batching.state needs input_name, output_name and data_type.")
        if not state.initial_state:
            dims = [1 if dim == -1 else dim for dim in state.dims]
            return zero_tensor(name, datatype, (*self._batch_shape, *dims))
        initial = state.initial_state[0]
        if len(state.initial_state) > 1 or initial.data_type != state.data_type:
            raise LoadError(f"state '{name}' takes one initial_state, of its own data_type.")
        shape = (*self._batch_shape, *initial.dims)
        if initial.data_file and math.prod(shape):
            path = source.folder / "initial_state" / initial.data_file
            return file_tensor(name, datatype, shape, source.repository, path)
        return zero_tensor(name, datatype, shape)
