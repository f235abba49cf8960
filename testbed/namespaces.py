"""Machines made of network namespaces, on a bridge that is itself in one.

Nothing is added to the host's own network. Where namespaces cannot be made, every machine is this
one, on loopback.
"""

import contextlib
import ctypes
import functools
import secrets
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

_NEW_NETWORK = 0x40000000  # CLONE_NEWNET
_CLOCK_SHIFT_S = 86_400


@dataclass(frozen=True)
class Machine:
    address: str = "127.0.0.1"
    namespace: str | None = None

    def command(self, *arguments):
        """Its process keeps the id that it starts with, so signals reach it."""
        prefix = ["ip", "netns", "exec", self.namespace] if self.namespace else []
        return [*prefix, *map(str, arguments)]

    @contextlib.contextmanager
    def entered(self):
        """Moves this thread there, with the sockets and processes that it makes meanwhile."""
        if not self.namespace:
            yield
            return
        with Path("/proc/thread-self/ns/net").open() as home:
            with Path("/var/run/netns", self.namespace).open() as there:
                _enter(there)
            try:
                yield
            finally:
                _enter(home)

    @contextlib.contextmanager
    def unplugged(self):
        """Packets vanish, and no connection is reset."""
        _ip(self.namespace, "link set dev eth0 down")
        try:
            yield
        finally:
            _ip(self.namespace, "link set dev eth0 up")


@contextlib.contextmanager
def network(count):
    """`count` machines. The first holds the bridge."""
    prefix = f"perfkit-{secrets.token_hex(4)}"
    machines = [Machine(f"10.77.0.{n}", f"{prefix}-{n}") for n in range(1, count + 1)]
    with contextlib.ExitStack() as stack:
        try:
            for machine in machines:
                _run("ip", "netns", "add", machine.namespace)
                stack.callback(_run, "ip", "netns", "delete", machine.namespace)
            _wire(machines)
        except (OSError, subprocess.CalledProcessError):
            machines = [Machine()] * count
        yield machines


@functools.cache
def shifted_clock():
    """A prefix that moves a command's monotonic clock, and by how many seconds; or none and 0."""
    prefix = ["unshare", "--time", f"--monotonic={_CLOCK_SHIFT_S}"]
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        theirs = _run(*prefix, sys.executable, "-c", "import time; print(time.monotonic())")
        if float(theirs) - time.monotonic() > _CLOCK_SHIFT_S / 2:
            return prefix, _CLOCK_SHIFT_S
    return [], 0


def _wire(machines):
    hub = machines[0].namespace
    _ip(hub, "link add name eth0 type bridge")
    for number, machine in enumerate(machines[1:]):
        _ip(hub, f"link add name port{number} type veth peer name eth0 netns {machine.namespace}")
        _ip(hub, f"link set dev port{number} master eth0 up")
    for machine in machines:
        _ip(machine.namespace, f"address add {machine.address}/24 dev eth0")
        _ip(machine.namespace, "link set dev eth0 up")
        _ip(machine.namespace, "link set dev lo up")


def _enter(namespace_file):
    if ctypes.CDLL(None, use_errno=True).setns(namespace_file.fileno(), _NEW_NETWORK):
        raise OSError(ctypes.get_errno(), "cannot enter the namespace")


def _ip(namespace, words):
    _run("ip", "-n", namespace, *words.split())


def _run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout
