"""Keeps track of the sequences in progress: which step is next, under which id, on which target."""

import itertools
from collections import deque
from collections.abc import Mapping
from typing import NamedTuple


class Step(NamedTuple):
    payload_id: int
    sequence_id: int
    target: int
    is_first: bool
    is_broken: bool = False


class Sequences:
    def __init__(self, first_id: int, last_id: int, worker: int, workers: int) -> None:
        own_ids = range(first_id, last_id + 1)[worker::workers]
        # Not itertools.cycle, which would keep a copy of every id.
        self._ids = itertools.chain.from_iterable(itertools.repeat(own_ids))
        self._live_ids: set[int] = set()
        self.most_live = len(own_ids)
        self.next_ids: Mapping[int, int | None] = {}  # For the payloads that are steps.
        self.ready: deque[Step] = deque()  # Next steps whose predecessor has been answered.

    @property
    def live(self) -> int:
        return len(self._live_ids)

    @property
    def has_free_id(self) -> bool:
        return self.live < self.most_live

    def begin(self, payload_id: int, target: int) -> Step:
        sequence_id = next(each for each in self._ids if each not in self._live_ids)
        self._live_ids.add(sequence_id)
        return Step(payload_id, sequence_id, target, is_first=True)

    def after(self, step: Step, was_answered: bool) -> None:
        """After a failure only the last step is still sent, to free the server's slot."""
        next_id = self.next_ids[step.payload_id]
        if next_id is None or (step.is_first and not was_answered):
            self._live_ids.discard(step.sequence_id)
            return
        while not was_answered and (later_id := self.next_ids[next_id]) is not None:
            next_id = later_id
        self.ready.append(Step(next_id, step.sequence_id, step.target, False, not was_answered))

    def forget_all(self) -> None:
        self._live_ids.clear()
        self.ready.clear()
