"""The server as a process: its parent, its children, its temporary files and its way out."""

import contextlib
import ctypes
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, TextIO

_ORPHAN_GRACE_S = 3.0  # How long an orderly stop may take once the parent has gone.
_WANTED_OPEN_FILES = 65536
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Process:
    def __init__(self) -> None:
        self._temporary: list[Path] = []
        self._exiting = threading.Lock()
        # Until the event loop takes over, there is nothing to finish.
        self.on_orphaned: Callable[[], None] = lambda: self.exit(0)

    def temporary_folder(self) -> Path:
        self._temporary.append(Path(tempfile.mkdtemp(prefix="perfkit-server-")))
        return self._temporary[-1]

    def exit_on_signals(self) -> None:
        signal.signal(signal.SIGINT, lambda *_: self.exit(130))
        signal.signal(signal.SIGTERM, lambda *_: self.exit(0))

    def follow_parent(self) -> TextIO:
        """Exits once stdin closes. Returns the real stdout, which no model can print to."""
        from_parent, to_parent = os.dup(0), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)

        def wait() -> None:
            with contextlib.suppress(OSError):
                while os.read(from_parent, 4096):
                    pass
            with contextlib.suppress(RuntimeError):  # The loop has closed: we are leaving anyway.
                self.on_orphaned()
            time.sleep(_ORPHAN_GRACE_S)
            self.exit(0)

        threading.Thread(target=wait, daemon=True).start()
        return to_parent

    def exit(self, code: int) -> NoReturn:
        """From any thread. Python's own exit would wait for a model that is stuck."""
        if not self._exiting.acquire(timeout=_ORPHAN_GRACE_S):
            os._exit(code)
        try:
            _kill_children()
            for folder in self._temporary:
                shutil.rmtree(folder, ignore_errors=True)
            sys.stdout.flush()
            sys.stderr.flush()
        finally:
            os._exit(code)


def _kill_children() -> None:
    import psutil

    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()


def keep_freed_memory() -> None:
    """Or glibc returns each large tensor to the kernel, and the next one pays in page faults."""
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def raise_open_file_limit() -> None:
    """Each connection is a file, and the usual soft limit is 1,024."""
    if sys.platform == "win32":
        return
    import resource

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _WANTED_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
