"""Messages between the server and a model's process, over a socket that only those two hold.

A frame is two lengths, a pickle, and the sizes of any large tensors; short frames are padded, to be
read in one call. Those tensors bypass the pickle. They go through shared memory where the channel
has enough, which saves a third of the CPU, and otherwise follow the frame.
"""

import contextlib
import mmap
import os
import pickle
import socket
import struct
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from perfkit_server.inference import InferRequest, InferResponse
from perfkit_server.tensors import Tensor

Packed = tuple[Any, ...]

_LENGTHS = struct.Struct("<QQ")  # The pickle's bytes, and the number of attachments.
_FIRST_READ_BYTES = 1024
_SHORT_BYTES = 64 << 10
_ATTACH_FROM_BYTES = 16 << 10
_SEND_BUFFER_BYTES = 4 << 20
_MAX_PARTS_PER_CALL = 512  # Below IOV_MAX.
_SHARED_BYTES = 16 << 20  # Only the pages that are used take memory.


def create_shared_file() -> int:
    """The descriptor of a file with no name, so that nothing is left behind."""
    if sys.platform == "linux":
        descriptor = os.memfd_create("perfkit-tensors")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)  # noqa: PTH108
    os.ftruncate(descriptor, _SHARED_BYTES)
    return descriptor


class Channel:
    """Any thread may send; one at a time may receive. Both raise EOFError once the peer is gone.

    With a shared file, the two ends must take strict turns, since each message overwrites the last.
    """

    def __init__(self, connection: socket.socket, shared_file: int | None = None) -> None:
        self._socket = connection
        self._shared = memoryview(b"" if shared_file is None else mmap.mmap(shared_file, 0))
        self._sending = threading.Lock()
        with contextlib.suppress(OSError):  # Linux caps the size; other systems may refuse it.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)

    def send(self, message: object) -> None:
        buffers: list[pickle.PickleBuffer] = []
        body = pickle.dumps(message, 5, buffer_callback=buffers.append)
        head = _LENGTHS.pack(len(body), len(buffers)) + body
        try:
            with self._sending:
                if not buffers:
                    self._socket.sendall(head.ljust(_FIRST_READ_BYTES))
                    return
                attachments = [buffer.raw() for buffer in buffers]
                sizes = list(map(len, attachments))
                head += struct.pack(f"<{len(sizes)}Q", *sizes)
                if sum(sizes) <= len(self._shared):
                    for slot in self._slots(sizes):
                        slot[:] = attachments.pop(0)
                self._send_parts([memoryview(head.ljust(_FIRST_READ_BYTES)), *attachments])
        except OSError as error:
            raise EOFError from error

    def receive(self) -> Any:
        head = bytearray(_FIRST_READ_BYTES)
        self._fill(memoryview(head))
        body_bytes, count = _LENGTHS.unpack_from(head)
        body_end = _LENGTHS.size + body_bytes
        if (missing := body_end + 8 * count - len(head)) > 0:
            head += bytes(missing)
            self._fill(memoryview(head)[_FIRST_READ_BYTES:])
        body = memoryview(head)[_LENGTHS.size : body_end]
        if not count:
            return pickle.loads(body)
        sizes = struct.unpack_from(f"<{count}Q", head, body_end)
        if sum(sizes) <= len(self._shared):  # Copied, since a tensor may outlive the next message.
            return pickle.loads(body, buffers=[bytearray(slot) for slot in self._slots(sizes)])
        attachments = [np.empty(size, np.uint8) for size in sizes]
        for attachment in attachments:
            self._fill(attachment.data)
        return pickle.loads(body, buffers=attachments)

    def fileno(self) -> int:
        return self._socket.fileno()

    def has_short_message(self) -> bool:
        """Whether `receive` would return at once, with no large tensor to copy."""
        try:
            waiting = self._socket.recv(_SHORT_BYTES, socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except OSError:
            return False
        if len(waiting) < _FIRST_READ_BYTES:
            return False
        body_bytes, count = _LENGTHS.unpack_from(waiting)
        return not count and len(waiting) >= _LENGTHS.size + body_bytes

    def shut_down(self) -> None:
        """Wakes whoever is blocked on the channel. What has already arrived can still be read."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._socket.close()
        self._shared = memoryview(b"")

    def _slots(self, sizes: Sequence[int]) -> Iterator[memoryview]:
        end = 0
        for size in sizes:
            end += size
            yield self._shared[end - size : end]

    def _send_parts(self, parts: list[memoryview]) -> None:
        while parts:
            sent = self._socket.sendmsg(parts[:_MAX_PARTS_PER_CALL])
            while parts and sent >= len(parts[0]):
                sent -= len(parts.pop(0))
            if sent:
                parts[0] = parts[0][sent:]

    def _fill(self, view: memoryview) -> None:
        try:
            while (count := self._socket.recv_into(view, 0, socket.MSG_WAITALL)) < len(view):
                if count == 0:
                    raise EOFError
                view = view[count:]
        except OSError as error:
            raise EOFError from error


# Plain tuples pickle several times faster than dataclasses.


def pack_tensors(tensors: Iterable[Tensor]) -> list[Packed]:
    return [
        (
            tensor.name,
            tensor.datatype,
            tensor.shape,
            bytearray(tensor.data)
            if len(tensor.data) < _ATTACH_FROM_BYTES
            else pickle.PickleBuffer(tensor.data),
        )
        for tensor in tensors
    ]


def unpack_tensors(packed: Iterable[Packed]) -> list[Tensor]:
    """Each owns writable memory: `.obj` undoes the read-only view that pickle may put on it."""
    return [
        Tensor(name, datatype, shape, memoryview(memoryview(data).obj))
        for name, datatype, shape, data in packed
    ]


def pack_request(request: InferRequest) -> Packed:
    """The inputs, then InferRequest's other fields in their order."""
    return (
        pack_tensors(request.inputs.values()),
        request.model,
        request.outputs,
        request.version,
        request.id,
        request.parameters,
        request.sequence_id,
        request.sequence_start,
        request.sequence_end,
        request.priority,
        request.timeout_us,
    )


def unpack_request(packed: Packed) -> InferRequest:
    inputs = {tensor.name: tensor for tensor in unpack_tensors(packed[0])}
    return InferRequest(packed[1], inputs, *packed[2:])


def pack_response(response: InferResponse) -> Packed:
    return pack_tensors(response.outputs), response.error, response.final, response.parameters


def unpack_response(packed: Packed) -> InferResponse:
    return InferResponse(unpack_tensors(packed[0]), *packed[1:])
