"""Lets the event loop feed a model's process itself, while quick executions queue up.

Passing each execution between the loop and an instance's thread costs more than a tiny model does.
The loop must never block, so anything else goes back to the thread: a large batch or result, a
process that has ended, and waiting for more requests.
"""

import asyncio
import os
import queue
from collections.abc import Callable

from perfkit_server.backends.base import RemoteInstance
from perfkit_server.scheduling.execution import Execution, responses_of

_MOST_BYTES = 64 << 10  # A socket's buffer takes this much at once.
_OVERHEAD_BYTES = 512  # For each request.


class Relay:
    def __init__(
        self,
        instance: RemoteInstance,
        loop: asyncio.AbstractEventLoop,
        advance: Callable[[Execution], Execution | None],
        answer: Callable[[Execution], None],
    ) -> None:
        """`advance` is given an execution that has its responses, and returns the next one."""
        self._instance, self._loop = instance, loop
        self._advance, self._answer = advance, answer
        self._descriptor = -1
        self._current: Execution | None = None
        self._left_over: queue.SimpleQueue[Execution | None] = queue.SimpleQueue()

    def run(self, first: Execution) -> Execution | None:
        """Blocks the instance's thread, and returns the execution that is left to it, if any."""
        if not _is_small(first):
            return first
        try:
            # A copy, since closing a stuck instance must not close what the loop is watching.
            self._descriptor = os.dup(self._instance.result_descriptor())
        except OSError:
            return first
        try:
            self._loop.call_soon_threadsafe(self._take_over, first)
            return self._left_over.get()
        finally:
            os.close(self._descriptor)

    def _take_over(self, first: Execution) -> None:
        self._loop.add_reader(self._descriptor, self._on_readable)
        os.set_blocking(self._descriptor, True)  # uvloop has undone this, for every copy.
        self._begin(first)

    def _begin(self, execution: Execution | None) -> None:
        self._current = execution
        if execution and _is_small(execution) and self._instance.begin(execution.requests):
            execution.has_begun = True
        else:
            self._hand_back()

    def _on_readable(self) -> None:
        execution = self._current
        assert execution
        if not self._instance.has_whole_result():
            self._hand_back()
            return
        execution.responses = responses_of(execution.requests, self._instance.end)
        self._begin(self._advance(execution))  # First, so that the model works while we answer.
        self._answer(execution)

    def _hand_back(self) -> None:
        self._loop.remove_reader(self._descriptor)
        left_over, self._current = self._current, None
        self._left_over.put(left_over)


def _is_small(execution: Execution) -> bool:
    size_bytes = 0
    for request in execution.requests:  # The message has the parameters; the inputs have any state.
        size_bytes += _OVERHEAD_BYTES + request.message_bytes
        for tensor in request.inputs.values():
            size_bytes += len(tensor.data)
    return size_bytes <= _MOST_BYTES
