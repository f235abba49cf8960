"""The dynamic batcher. Without `dynamic_batching` in the config, each request runs alone."""

from collections import deque
from collections.abc import Callable, Sequence

from perfkit_server.inference import InferResponse
from perfkit_server.pbtxt import ModelConfig
from perfkit_server.scheduling.batching_rules import Batch, BatchingRules, ShapeKeys
from perfkit_server.scheduling.job import Job
from perfkit_server.scheduling.priority_queue import PriorityQueue

_BATCHES_AHEAD_PER_INSTANCE = 2


class DynamicBatcher:
    def __init__(
        self,
        config: ModelConfig,
        instances: int,
        merges_unequal_shapes: Callable[[], bool] = lambda: False,
    ) -> None:
        batching = config.dynamic_batching
        batches = config.HasField("dynamic_batching") and config.max_batch_size > 0
        self._rules = BatchingRules.of(config.max_batch_size if batches else 0, batching)
        self._shape_keys = ShapeKeys(config) if batches else None
        self._queue = PriorityQueue(batching)
        self._merges_unequal_shapes = merges_unequal_shapes
        # Limits, timeouts and priorities apply to the queue, so with any of them requests
        # stay there until an instance is free.
        policy = batching.default_queue_policy
        holds_back = (
            batching.priority_levels
            or policy.max_queue_size
            or policy.default_timeout_microseconds
            or policy.allow_timeout_override
        )
        self._ahead = _BATCHES_AHEAD_PER_INSTANCE * instances if batches and not holds_back else 0
        self._ready: deque[Batch] = deque()
        self.waiting = 0

    def add(self, job: Job, now_ns: int) -> None:
        if self._shape_keys:
            job.shape_key = self._shape_keys.of(job.request)
        self._form(self._ahead, now_ns)  # A delay may have ended while the instances were busy.
        self._queue.add(job)
        self.waiting += 1
        self._form(self._ahead, now_ns)

    def take(self, instance: int, now_ns: int) -> tuple[list[Job], int | None]:
        if self._shape_keys is None:  # Each runs alone, so there are no rules to apply.
            job = next(iter(self._queue), None)
            return [job] if job and self.remove(job) else [], None
        retry_ns = self._form(self._ahead or 1, now_ns)
        if not self._ready:
            return [], retry_ns
        batch = self._ready.popleft()
        while self._ready and self._may_merge(batch, self._ready[0], now_ns):
            batch.extend(self._ready.popleft().jobs)
        self.waiting -= len(batch.jobs)
        self._form(self._ahead, now_ns)
        return batch.jobs, None

    def executed(
        self, jobs: Sequence[Job], responses: Sequence[InferResponse], now_ns: int
    ) -> None:
        pass

    def remove(self, job: Job) -> bool:
        removed = self._queue.remove(job) or self._remove_from_ready(job)
        self.waiting -= removed
        return removed

    def expire(self, job: Job) -> bool:
        rejected = self._queue.expire(job)
        self.waiting -= rejected
        return rejected

    def _form(self, limit: int, now_ns: int) -> int | None:
        """Hands over batches until `limit` are ready. Returns when a delay in the way will end."""
        while len(self._ready) < limit and self._queue:
            is_open = self._ready and not self._ready[-1].closed
            batch = self._ready[-1] if is_open else Batch()
            choice = self._rules.choose(batch, self._queue, now_ns)
            if choice.retry_ns is not None:
                return choice.retry_ns
            for job in choice.jobs:
                self._queue.remove(job)
            batch.extend(choice.jobs)
            batch.closed, batch.saturated = choice.closed, choice.saturated
            if not is_open:
                self._ready.append(batch)
        return None

    def _may_merge(self, batch: Batch, following: Batch, now_ns: int) -> bool:
        """An instance also takes the next batch, if that has waited out the delay and fits."""
        first = following.jobs[0]
        return (
            0 < self._rules.delay_ns < now_ns - first.arrived_ns
            and not (batch.saturated or following.saturated)
            and batch.rows + following.rows <= self._rules.max_rows
            and (first.shape_key == batch.jobs[0].shape_key or self._merges_unequal_shapes())
        )

    def _remove_from_ready(self, job: Job) -> bool:
        for position, batch in enumerate(self._ready):
            if job in batch.jobs:
                batch.jobs.remove(job)
                batch.rows -= job.request.rows
                if not batch.jobs:
                    del self._ready[position]
                return True
        return False
