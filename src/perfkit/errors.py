"""Errors that reach a user as one message, and the exit codes that go with them."""

from enum import IntEnum


class ExitCode(IntEnum):
    PASSED = 0
    FAILED = 1
    BAD_INPUT = 2
    UNTRUSTED = 3
    INTERRUPTED = 130


class PerfkitError(Exception):
    """The message gives the place, the cause and the fix."""

    exit_code = ExitCode.UNTRUSTED


class InputError(PerfkitError):
    """A flag, a file or a name that the user gave is wrong."""

    exit_code = ExitCode.BAD_INPUT


class RunError(PerfkitError):
    """The input is sound, but the job could not be done: no server, no disk, a lost worker."""
