"""How a model's process reaches the server, from any of its threads."""

import contextlib
import itertools
import os
import queue
import signal
import threading
from pathlib import Path
from typing import Any

from perfkit_server.backends.python.channel import Channel


class Link:
    version_folder = Path()
    _channel: Channel

    def __init__(self) -> None:
        self._tickets = itertools.count()
        self._waiting: dict[int, queue.SimpleQueue[Any]] = {}

    def connect(self, channel: Channel) -> None:
        self._channel = channel
        threading.Thread(target=self._listen, daemon=True).start()

    def tell(self, *event: object) -> None:
        with contextlib.suppress(EOFError):
            self._channel.send(event)

    def ask(self, question: str, *arguments: object) -> tuple[int, "queue.SimpleQueue[Any]"]:
        """The question's ticket, and the queue on which its replies will come."""
        ticket = next(self._tickets)
        replies = self._waiting[ticket] = queue.SimpleQueue()
        self.tell(question, ticket, *arguments)
        return ticket, replies

    def _listen(self) -> None:
        try:
            while True:
                ticket, value, last = self._channel.receive()
                (self._waiting.pop(ticket) if last else self._waiting[ticket]).put(value)
        except EOFError:
            end_process_group()


def end_process_group() -> None:
    """The server has gone. This process leads a group, which holds whatever the model started."""
    os.killpg(os.getpid(), signal.SIGKILL)


# One for the process, since a model reaches it through module-level names.
server = Link()
