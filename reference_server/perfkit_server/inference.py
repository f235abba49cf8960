"""A request and its responses, as front ends, schedulers and backends all see them."""

from collections.abc import Callable
from dataclasses import dataclass, field

from perfkit_server.errors import ServerError
from perfkit_server.tensors import Tensor

Parameter = bool | int | float | str


@dataclass(slots=True)
class InferResponse:
    """Outputs or an error. A decoupled model may end with a final response that has neither."""

    outputs: list[Tensor] = field(default_factory=list)
    error: ServerError | None = None
    final: bool = True
    parameters: dict[str, Parameter] = field(default_factory=dict)


def _discard(response: InferResponse) -> None:
    pass


@dataclass(slots=True, eq=False)
class InferRequest:
    """By the time that a backend sees it, a request has been checked against the config.

    Its inputs are then reshaped and joined by the sequence batcher's controls and state, and
    `outputs` names each output to compute. Shapes include the batch dimension.
    """

    model: str
    inputs: dict[str, Tensor]
    outputs: list[str] = field(default_factory=list)  # Empty asks for all.
    version: int = -1  # -1 asks for the latest; the server fills in the one that it chose.
    id: str = ""
    parameters: dict[str, Parameter] = field(default_factory=dict)  # Less the reserved ones.
    sequence_id: int | str = 0
    sequence_start: bool = False
    sequence_end: bool = False
    priority: int = 0
    timeout_us: int = 0

    # Set by the server.
    message_bytes: int = 0  # The size of what the client sent, which the inputs may keep alive.
    rows: int = 1  # The batch size; 1 for a model with no batch dimension.
    cancelled: bool = False  # The client has gone.
    # For decoupled models only: delivers a response, from any thread, until one is final.
    send: Callable[[InferResponse], None] = _discard

    @property
    def label(self) -> str:
        """What Triton puts before a message about this request."""
        return f"[request id: {self.id or '<id_unknown>'}] "
