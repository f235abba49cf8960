"""Regions of system or CUDA shared memory that clients have registered. Every access is checked."""

import contextlib
import os
import stat
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from perfkit_server import cuda
from perfkit_server.errors import ServerError, Status
from perfkit_server.tensors import Buffer

MAX_REGIONS = 4096
_SEGMENTS = Path("/dev/shm")


class Slice(NamedTuple):
    region: str
    offset: int
    byte_size: int


class Region(ABC):
    kind: str
    byte_size: int

    @abstractmethod
    def read(self, offset: int, byte_size: int) -> Buffer: ...

    @abstractmethod
    def write(self, offset: int, data: Buffer) -> None: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def status(self) -> dict[str, Any]: ...


class SystemRegion(Region):
    """Read and written as a file. If mapped, a client that shrank it would crash the server."""

    kind = "system"

    def __init__(self, key: str, offset: int, byte_size: int) -> None:
        self._key, self._offset, self.byte_size = key, offset, byte_size
        name = key.lstrip("/")
        try:
            if "/" in name:
                raise ValueError(name)
            self._file = os.open(_SEGMENTS / name, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
        except (OSError, ValueError) as error:
            message = f"Unable to open shared memory region: '{key}'"
            raise ServerError(message, Status.INTERNAL) from error
        try:
            self._require(offset + byte_size)
        except ServerError:
            self.close()
            raise

    def read(self, offset: int, byte_size: int) -> Buffer:
        self._require(self._offset + offset + byte_size)
        return os.pread(self._file, byte_size, self._offset + offset)

    def write(self, offset: int, data: Buffer) -> None:
        self._require(self._offset + offset + len(data))
        if os.pwrite(self._file, data, self._offset + offset) != len(data):
            raise ServerError(f"no room for shared memory region '{self._key}'", Status.INTERNAL)

    def close(self) -> None:
        os.close(self._file)

    def status(self) -> dict[str, Any]:
        return {"key": self._key, "offset": self._offset, "byte_size": self.byte_size}

    def _require(self, end: int) -> None:
        status = os.fstat(self._file)
        if not stat.S_ISREG(status.st_mode) or end > status.st_size:
            raise ServerError(f"Invalid shared memory region: '{self._key}'", Status.INTERNAL)


class CudaRegion(Region):
    """Tensors are copied through the host, since every backend takes its inputs from there."""

    kind = "cuda"

    def __init__(self, raw_handle: bytes, device_id: int, byte_size: int) -> None:
        self._device_id, self.byte_size = device_id, byte_size
        with self._on_device():
            self._address = cuda.ipc_open(raw_handle)
            available = cuda.bytes_from(self._address)
        if byte_size > available:
            self.close()
            raise ServerError(
                f"the CUDA shared memory region has {available} bytes, not {byte_size}"
            )

    def read(self, offset: int, byte_size: int) -> Buffer:
        with self._on_device():
            return cuda.read(self._address + offset, byte_size)

    def write(self, offset: int, data: Buffer) -> None:
        with self._on_device():
            cuda.write(self._address + offset, data)

    def close(self) -> None:
        with contextlib.suppress(ServerError), self._on_device():
            cuda.ipc_close(self._address)

    def status(self) -> dict[str, Any]:
        return {"device_id": self._device_id, "byte_size": self.byte_size}

    @contextlib.contextmanager
    def _on_device(self) -> Iterator[None]:
        try:
            cuda.set_device(self._device_id)
            yield
        except (cuda.CudaError, OverflowError) as error:
            raise ServerError(f"failed to use CUDA shared memory: {error}") from error


class SharedMemory:
    def __init__(self, max_read_bytes: int) -> None:
        self.max_read_bytes = max_read_bytes
        self._regions: dict[str, Region] = {}

    def register_system(self, name: str, key: str, offset: int, byte_size: int) -> None:
        self._check_new(name)
        self._regions[name] = SystemRegion(key, offset, byte_size)

    def register_cuda(self, name: str, raw_handle: bytes, device_id: int, byte_size: int) -> None:
        self._check_new(name)
        self._regions[name] = CudaRegion(raw_handle, device_id, byte_size)

    def unregister(self, kind: str, name: str = "") -> None:
        """With no name, all regions of that kind. The segments stay: they are the client's."""
        for each in self._named(kind, name):
            self._regions.pop(each).close()

    def status(self, kind: str, name: str = "") -> list[dict[str, Any]]:
        names = self._named(kind, name)
        if name and not names:
            message = f"Unable to find {kind} shared memory region: '{name}'"
            raise ServerError(message, Status.NOT_FOUND)
        return [{"name": each, **self._regions[each].status()} for each in names]

    def region_of(self, part: Slice) -> Region:
        """The region, if the slice lies within it."""
        region = self._regions.get(part.region)
        if region is None:
            message = f"Unable to find shared memory region: '{part.region}'"
            raise ServerError(message, Status.NOT_FOUND)
        if not 0 <= part.offset < region.byte_size:
            raise ServerError(f"Invalid offset for shared memory region: '{part.region}'")
        if not 0 <= part.byte_size <= region.byte_size - part.offset:
            raise ServerError(
                f"Invalid offset + byte size for shared memory region: '{part.region}'"
            )
        return region

    def _named(self, kind: str, name: str) -> list[str]:
        return [n for n, region in self._regions.items() if region.kind == kind and name in ("", n)]

    def _check_new(self, name: str) -> None:
        if name in self._regions:
            raise ServerError(
                f"shared memory region '{name}' already in manager", Status.ALREADY_EXISTS
            )
        if not name or len(self._regions) >= MAX_REGIONS:
            raise ServerError(f"a region needs a name, and at most {MAX_REGIONS} can be registered")
