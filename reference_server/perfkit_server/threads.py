"""Work that the event loop does not wait for."""

import asyncio
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

_TASKS: set[asyncio.Task[None]] = set()  # The loop itself holds a task only weakly.


def in_background(work: Coroutine[object, object, None]) -> None:
    task = asyncio.create_task(work)
    _TASKS.add(task)
    task.add_done_callback(_TASKS.discard)


async def in_thread(work: Callable[..., T], *arguments: object) -> T:
    """Unlike a pool's thread, this one holds up neither other work nor the exit if it sticks."""
    result = Future[T]()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(work(*arguments))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)
