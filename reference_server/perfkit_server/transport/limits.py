"""Bounds on what clients can make the server hold."""

from dataclasses import dataclass

from perfkit_server.errors import ServerError, Status
from perfkit_server.tensors import Buffer

MAX_HEADER_BYTES = 64 << 10


def too_large(limit_bytes: int) -> ServerError:
    return ServerError(
        f"the request is larger than {limit_bytes} bytes. "
        "Send less, or start the server with a higher --max-request-mb.",
        Status.RESOURCE_EXHAUSTED,
    )


@dataclass
class Limits:
    """Shared by all connections."""

    request_bytes: int
    buffered_bytes: int  # For all uploads together, and for one connection's unsent replies.
    stall_s: float = 30.0  # How long a client may pause in the middle of a request.
    uploading_bytes: int = 0


class Upload:
    """A request's body as it arrives. Memory follows the bytes received, not those announced."""

    __slots__ = ("_data", "_limits", "size")

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._data = bytearray()
        self.size = 0

    def add(self, chunk: Buffer) -> None:
        limits = self._limits
        if self.size + len(chunk) > limits.request_bytes:
            raise too_large(limits.request_bytes)
        if limits.uploading_bytes + len(chunk) > max(limits.buffered_bytes, limits.request_bytes):
            raise ServerError("Exceeds maximum queue size", Status.UNAVAILABLE)
        self._data += chunk
        self.size += len(chunk)
        limits.uploading_bytes += len(chunk)

    def take(self) -> memoryview:
        """Hands over the bytes so far, and starts afresh."""
        data, self._data = self._data, bytearray()
        self._limits.uploading_bytes -= self.size
        self.size = 0
        return memoryview(data)
