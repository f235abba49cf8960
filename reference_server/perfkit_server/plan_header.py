"""Reads the first bytes of a TensorRT plan, with no need for TensorRT or a GPU.

NVIDIA does not document the layout. From TensorRT 8.6 on, a plan starts, in little-endian:

    0   `ftrt`
    16  u64, the size of the whole plan
    24  four u8: major, minor, patch, build

That has been confirmed on plans of 8.6 and 10.x only, so any other reading is marked as a hint.
Before 8.6 a plan starts with `ptrt` and holds a format number (u32 at 8) but no version.
"""

import enum
import os
import struct
from dataclasses import dataclass, replace
from pathlib import Path

_MAGIC = b"ftrt"
_OLD_MAGIC = b"ptrt"
_SAFETY_MAGIC = b"NLYM"
_LFS_START = b"version https://git-lfs"
_HEADER = struct.Struct("<4s12xQ4B")
_OLD_HEADER = struct.Struct("<4s4xI")
_WRAPPER_LENGTH = struct.Struct("<I")
_MAX_WRAPPER_BYTES = 1 << 20
_PLAUSIBLE_MAJORS = range(8, 40)
# As users have reported them; the list is known to have gaps.
_OLD_FORMATS = {205: (8, 2), 213: (8, 4), 232: (8, 5)}


class PlanKind(enum.Enum):
    PLAN = "plan"
    OLD_PLAN = "old plan"  # Built before 8.6: no version inside.
    WRAPPED_PLAN = "wrapped plan"  # A length and JSON come first, as Ultralytics exports them.
    SAFETY_PLAN = "safety plan"  # For the automotive safety runtime.
    LFS_POINTER = "Git LFS pointer"
    NOT_A_PLAN = "not a plan"


@dataclass(frozen=True)
class PlanHeader:
    kind: PlanKind
    file_bytes: int
    version: tuple[int, ...] | None = None
    """(major, minor, patch, build); for an old plan, a guess at (major, minor)."""
    version_is_hint: bool = False
    """The version comes from an unconfirmed layout or a guess, so it must not fail anything."""
    declared_bytes: int | None = None
    """The size that the whole file should have."""
    truncated: bool = False
    """The file is shorter than it should be. Only ever set where the layout is confirmed."""
    format_number: int | None = None
    """An old plan's serialization version, which TensorRT's errors call the version tag."""
    offset: int = 0
    """Where the plan proper starts, in a wrapped plan."""

    @property
    def version_text(self) -> str | None:
        return ".".join(map(str, self.version)) if self.version else None


def read_plan_header(path: str | os.PathLike[str]) -> PlanHeader:
    """Raises OSError if the file cannot be read, and nothing else, whatever it holds."""
    with Path(path).open("rb") as file:
        head = file.read(_WRAPPER_LENGTH.size + _MAX_WRAPPER_BYTES + _HEADER.size)
        return parse_plan_header(head, os.fstat(file.fileno()).st_size)


def parse_plan_header(head: bytes, file_bytes: int) -> PlanHeader:
    """`head` is the start of a file of `file_bytes` bytes."""
    if head.startswith(_LFS_START):
        return PlanHeader(PlanKind.LFS_POINTER, file_bytes)
    if head.startswith(_SAFETY_MAGIC):
        return PlanHeader(PlanKind.SAFETY_PLAN, file_bytes)
    header = _parse_bare(head, file_bytes) or _parse_wrapped(head, file_bytes)
    return header or PlanHeader(PlanKind.NOT_A_PLAN, file_bytes)


def _parse_bare(head: bytes, file_bytes: int) -> PlanHeader | None:
    if head.startswith(_MAGIC):
        return _parse_versioned(head, file_bytes)
    if head.startswith(_OLD_MAGIC):
        return _parse_old(head, file_bytes)
    return None


def _parse_versioned(head: bytes, file_bytes: int) -> PlanHeader:
    if len(head) < _HEADER.size:
        return PlanHeader(PlanKind.PLAN, file_bytes, truncated=True)
    _, declared_bytes, major, minor, patch, build = _HEADER.unpack_from(head)
    if major not in _PLAUSIBLE_MAJORS:
        return PlanHeader(PlanKind.PLAN, file_bytes)
    confirmed = major == 10 or (major, minor) == (8, 6)
    return PlanHeader(
        PlanKind.PLAN,
        file_bytes,
        version=(major, minor, patch, build),
        version_is_hint=not confirmed,
        declared_bytes=declared_bytes,
        truncated=confirmed and file_bytes < declared_bytes,
    )


def _parse_old(head: bytes, file_bytes: int) -> PlanHeader:
    if len(head) < _OLD_HEADER.size:
        return PlanHeader(PlanKind.OLD_PLAN, file_bytes, truncated=True)
    _, number = _OLD_HEADER.unpack_from(head)
    version = _OLD_FORMATS.get(number)
    return PlanHeader(
        PlanKind.OLD_PLAN,
        file_bytes,
        version=version,
        version_is_hint=version is not None,
        format_number=number,
    )


def _parse_wrapped(head: bytes, file_bytes: int) -> PlanHeader | None:
    start = _WRAPPER_LENGTH.size
    if head[start : start + 1] != b"{":
        return None
    offset = start + _WRAPPER_LENGTH.unpack_from(head)[0]
    inner = _parse_bare(head[offset:], file_bytes - offset)
    if inner is None:
        return None
    return replace(
        inner,
        kind=PlanKind.WRAPPED_PLAN,
        file_bytes=file_bytes,
        declared_bytes=None if inner.declared_bytes is None else inner.declared_bytes + offset,
        offset=offset,
    )
