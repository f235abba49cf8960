"""The orders that a worker takes. Times are in nanoseconds from the start of the run."""

from dataclasses import dataclass, field

from perfkit.tensors import Parameters

# A request's number is its worker's times this, plus its seq. It travels as the request id.
NUMBERS_PER_WORKER = 10**12
OPEN_LOOP_MAX_IN_FLIGHT = 10_000


@dataclass(frozen=True)
class PayloadOrder:
    id: int
    model: str
    version: str
    inputs: list[tuple[str, str, list[int], int]]  # Name, type, shape, and length of the data.
    outputs: list[str]
    parameters: Parameters
    next_id: int | None
    output_bytes: dict[str, int]  # Room in shared memory.


@dataclass(frozen=True)
class StageOrder:
    """One worker's share of a stage. A trace's times and groups come ahead, in a `trace`."""

    groups: list[list[int]]
    weights: list[float]
    timeout_ns: int
    start_ns: int | None = None  # None for at once.
    concurrency: int | None = None  # A closed loop; otherwise `corners` or a trace pace it.
    corners: list[tuple[int, float]] = field(default_factory=list)
    poisson: bool = False
    max_in_flight: int = OPEN_LOOP_MAX_IN_FLIGHT
    warmup_ns: int = 0
    warmup_count: int = 0
    duration_ns: int | None = None
    count: int | None = None
    live_sequences: int = 1
    seed: int = 0
    workers: int = 1
    # Set to send alone: to this target only, and with every reply handed back whole.
    alone_to_target: int | None = None
