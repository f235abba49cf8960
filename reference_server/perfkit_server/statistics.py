"""One model version's counters, with the meanings that Triton gives them."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

FAILURE_REASONS = ("REJECTED", "CANCELED", "BACKEND", "OTHER")


class ComputeTime(NamedTuple):
    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0


@dataclass(slots=True)
class ComputeTotal:
    count: int = 0
    input_ns: int = 0
    infer_ns: int = 0
    output_ns: int = 0

    def add(self, compute: ComputeTime) -> None:
        self.count += 1
        self.input_ns += compute.input_ns
        self.infer_ns += compute.infer_ns
        self.output_ns += compute.output_ns

    def as_dict(self) -> dict[str, Any]:
        return {
            "compute_input": _duration(self.count, self.input_ns),
            "compute_infer": _duration(self.count, self.infer_ns),
            "compute_output": _duration(self.count, self.output_ns),
        }


@dataclass(slots=True)
class Statistics:
    """Written only on the event loop, and before the response goes, so it never lags."""

    in_flight: int = 0  # Accepted, and not yet answered in full.
    last_inference_ms: int = 0
    inference_count: int = 0
    execution_count: int = 0
    success_ns: int = 0
    queue_ns: int = 0
    successes: ComputeTotal = field(default_factory=ComputeTotal)
    fail_ns: int = 0
    failures: dict[str, int] = field(default_factory=lambda: dict.fromkeys(FAILURE_REASONS, 0))
    batches: dict[int, ComputeTotal] = field(default_factory=dict)

    def count_execution(self, rows: int, compute: ComputeTime) -> None:
        self.execution_count += 1
        self.last_inference_ms = time.time_ns() // 1_000_000
        if rows not in self.batches:
            self.batches[rows] = ComputeTotal()
        self.batches[rows].add(compute)

    def count_success(self, rows: int, total_ns: int, queue_ns: int, compute: ComputeTime) -> None:
        """Each request is charged its batch's whole compute time, not a share."""
        self.inference_count += rows
        self.success_ns += total_ns
        self.queue_ns += queue_ns
        self.successes.add(compute)

    def count_failure(self, reason: str, total_ns: int) -> None:
        self.failures[reason] += 1
        self.fail_ns += total_ns

    def as_dict(self) -> dict[str, Any]:
        return {
            "last_inference": self.last_inference_ms,
            "inference_count": self.inference_count,
            "execution_count": self.execution_count,
            "inference_stats": {
                "success": _duration(self.successes.count, self.success_ns),
                "fail": _duration(sum(self.failures.values()), self.fail_ns),
                "queue": _duration(self.successes.count, self.queue_ns),
                **self.successes.as_dict(),
                "cache_hit": _duration(0, 0),
                "cache_miss": _duration(0, 0),
            },
            "response_stats": {},
            "batch_stats": [
                {"batch_size": rows, **self.batches[rows].as_dict()}
                for rows in sorted(self.batches)
            ],
            "memory_usage": [],
        }


def _duration(count: int, ns: int) -> dict[str, int]:
    return {"count": count, "ns": ns}
