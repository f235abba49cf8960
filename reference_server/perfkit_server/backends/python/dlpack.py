"""Moves arrays in and out of DLPack capsules. NumPy's own support lacks BF16 and CUDA."""

import ctypes
import math
from typing import Any

import numpy as np

from perfkit_server import cuda
from perfkit_server.backends.python.pb_errors import TritonModelException
from perfkit_server.tensors import NUMPY_TYPES, Array

CPU, _CUDA, _PINNED = 1, 2, 3
_BFLOAT_CODE = 4
_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
_DTYPES = {
    (_TYPE_CODES.get(dtype.kind, _BFLOAT_CODE), 8 * dtype.itemsize): dtype
    for name, dtype in NUMPY_TYPES.items()
    if name != "BYTES"
}
_LEGACY_DEFAULT_STREAM = 1
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def to_capsule(array: Array) -> Any:
    if not array.flags.writeable:  # A capsule cannot say so.
        array = array.copy()
    if array.dtype != NUMPY_TYPES["BF16"]:
        return array.__dlpack__()
    capsule = array.view(np.uint16).__dlpack__()
    _contents(capsule).type_code = _BFLOAT_CODE
    return capsule


def to_array(source: Any) -> Array:
    """`source` is a capsule, or has `__dlpack__`."""
    capsule = source
    if hasattr(source, "__dlpack__"):
        on_gpu = source.__dlpack_device__()[0] == _CUDA
        # Naming the stream that the copy will use makes the producer's work finish first.
        capsule = source.__dlpack__(**{"stream": _LEGACY_DEFAULT_STREAM} if on_gpu else {})
    tensor = _contents(capsule)
    dtype = _DTYPES.get((tensor.type_code, tensor.bits)) if tensor.lanes == 1 else None
    if dtype is None:
        raise TritonModelException("This DLPack tensor has a type that KServe cannot carry.")
    shape = tuple(tensor.shape[: tensor.rank]) if tensor.rank else ()
    if 0 in shape:
        return np.empty(shape, dtype)
    if tensor.strides and not _is_contiguous(shape, tensor.strides[: tensor.rank]):
        raise TritonModelException("DLPack tensor is not contiguous. Make it so, in C order.")
    memory = _memory(capsule, tensor, math.prod(shape) * dtype.itemsize)
    return np.frombuffer(memory, dtype).reshape(shape)


def _contents(capsule: object) -> _DLTensor:
    try:
        return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    except ValueError:
        raise TritonModelException(
            "from_dlpack takes an unused DLPack capsule, or an object with __dlpack__."
        ) from None


def _is_contiguous(shape: tuple[int, ...], strides: list[int]) -> bool:
    return all(
        size == 1 or stride == math.prod(shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(shape, strides, strict=True))
    )


def _memory(capsule: object, tensor: _DLTensor, byte_size: int) -> Any:
    address = tensor.data + tensor.byte_offset
    if tensor.device_type == _CUDA:
        with cuda.on_device(tensor.device_id):
            return cuda.read(address, byte_size)
    if tensor.device_type not in (CPU, _PINNED):
        raise TritonModelException(f"DLPack device type {tensor.device_type} is not supported.")
    memory: Any = (ctypes.c_ubyte * byte_size).from_address(address)
    memory.owner = capsule  # An unconsumed capsule frees its tensor when it is itself freed.
    return memory
