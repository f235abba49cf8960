"""The dynamic batcher's queue: priority levels, each with its own size limit and timeout."""

from collections.abc import Iterator
from typing import Any

from perfkit_server.errors import ServerError, Status
from perfkit_server.inference import InferRequest
from perfkit_server.scheduling.job import Job


def queue_full(request: InferRequest) -> ServerError:
    return ServerError(f"{request.label}Exceeds maximum queue size", Status.UNAVAILABLE)


class _Level:
    def __init__(self, policy: Any) -> None:
        self.max_size: int = policy.max_queue_size
        self.timeout_us: int = policy.default_timeout_microseconds
        self.may_override: bool = policy.allow_timeout_override
        self.delays: bool = policy.timeout_action == policy.DELAY
        # Dictionaries keep their order, and let a cancelled job leave from the middle.
        self.fresh: dict[Job, None] = {}
        self.delayed: dict[Job, None] = {}

    def __len__(self) -> int:
        return len(self.fresh) + len(self.delayed)


class PriorityQueue:
    def __init__(self, batching: Any) -> None:
        self._batching = batching
        self._level_count: int = batching.priority_levels
        self._default_level: int = batching.default_priority_level
        self._levels: dict[int, _Level] = {}  # In order. Made on use, as there may be 2**64.
        self._level_of: dict[Job, int] = {}

    def __len__(self) -> int:
        return len(self._level_of)

    def __iter__(self) -> Iterator[Job]:
        for level in self._levels.values():
            yield from level.fresh
            yield from level.delayed

    def add(self, job: Job) -> None:
        request = job.request
        in_range = 0 < request.priority <= self._level_count
        number = request.priority if in_range else self._default_level
        level = self._level(number)
        if 0 < level.max_size <= len(level):
            raise queue_full(request)
        # As in Triton, a request can only shorten a timeout that the config sets.
        shortens = level.may_override and 0 < request.timeout_us < level.timeout_us
        job.timeout_ns = (request.timeout_us if shortens else level.timeout_us) * 1000
        level.fresh[job] = None
        self._level_of[job] = number

    def remove(self, job: Job) -> bool:
        number = self._level_of.pop(job, None)
        if number is None:
            return False
        level = self._levels[number]
        level.fresh.pop(job, None)
        level.delayed.pop(job, None)
        if not level and number != self._default_level:
            del self._levels[number]
        return True

    def expire(self, job: Job) -> bool:
        if job not in self._level_of:
            return False
        level = self._levels[self._level_of[job]]
        if not level.delays:
            return self.remove(job)
        level.delayed[job] = level.fresh.pop(job, None)
        return False

    def _level(self, number: int) -> _Level:
        if number not in self._levels:
            policies = self._batching.priority_queue_policy
            level = _Level(policies.get(number, self._batching.default_queue_policy))
            self._levels = dict(sorted((self._levels | {number: level}).items()))
        return self._levels[number]
