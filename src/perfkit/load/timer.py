"""Wakes the event loop at an exact time, without spinning.

The loop's own timers count in milliseconds. A timerfd is good to tens of microseconds.
"""

import asyncio
import ctypes
import os
import sys
import time
from collections.abc import Callable

from perfkit.units import NS_PER_S

_ABSOLUTE_TIME = 1  # TFD_TIMER_ABSTIME


class LoopTimer:
    """For systems without timerfd. It may fire a little early, so callers check the clock."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._loop = asyncio.get_running_loop()
        self._handle: asyncio.Handle | None = None

    def set(self, due_ns: int) -> None:
        self.close()
        delay_s = (due_ns - time.monotonic_ns()) / NS_PER_S
        self._handle = self._loop.call_later(max(delay_s, 0), self._callback)

    def close(self) -> None:
        if self._handle:
            self._handle.cancel()

    clear = close


class FdTimer:
    """The callback must call `set` or `clear`, which is what resets the descriptor."""

    def __init__(self, callback: Callable[[], None]) -> None:
        libc = ctypes.PyDLL(None, use_errno=True)  # PyDLL keeps the GIL: these calls never block.
        self._fd = libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if self._fd < 0:
            raise OSError(ctypes.get_errno(), "cannot create a timer")
        self._set_time = libc.timerfd_settime
        self._spec = (ctypes.c_long * 4)()  # The interval, then the time; seconds and ns each.
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._fd, callback)

    def set(self, due_ns: int) -> None:
        self._spec[2], self._spec[3] = divmod(due_ns, NS_PER_S)
        self._set_time(self._fd, _ABSOLUTE_TIME, self._spec, None)

    def clear(self) -> None:
        self.set(0)

    def close(self) -> None:
        self._loop.remove_reader(self._fd)
        os.close(self._fd)


Timer = FdTimer if sys.platform == "linux" else LoopTimer
