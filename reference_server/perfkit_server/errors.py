"""What can go wrong: a request that is refused, and a model or server that cannot start."""

from enum import Enum

# An error may quote the client at length, and gRPC clients refuse trailers beyond 8 kB.
_MAX_MESSAGE_BYTES = 4000


class Status(Enum):
    """A gRPC status code, and the HTTP status that Triton pairs with it."""

    CANCELLED = (1, 400)
    INVALID_ARGUMENT = (3, 400)
    DEADLINE_EXCEEDED = (4, 504)
    NOT_FOUND = (5, 404)
    ALREADY_EXISTS = (6, 400)
    RESOURCE_EXHAUSTED = (8, 413)
    UNIMPLEMENTED = (12, 501)
    INTERNAL = (13, 500)
    UNAVAILABLE = (14, 503)

    def __init__(self, grpc: int, http: int) -> None:
        self.grpc, self.http = grpc, http


class ServerError(Exception):
    """Ends one request. The client gets the message and the status."""

    def __init__(self, message: str, status: Status = Status.INVALID_ARGUMENT) -> None:
        super().__init__(message)
        self.message = message
        self.status = status

    def __reduce__(self) -> tuple[type["ServerError"], tuple[str, Status]]:
        return ServerError, (self.message, self.status)

    def fit_to_send(self) -> "ServerError":
        """With a message of bounded length, in valid UTF-8."""
        text = self.message.encode(errors="backslashreplace")
        # gRPC spends three bytes on each that is not plain ASCII.
        escaped = sum(not 0x20 <= byte < 0x7F or byte == 0x25 for byte in text[:_MAX_MESSAGE_BYTES])
        if len(text) + 2 * escaped > _MAX_MESSAGE_BYTES:
            keep = _MAX_MESSAGE_BYTES // 6
            text = text[:keep] + b" ... " + text[-keep:]
        return ServerError(text.decode(errors="ignore"), self.status)


def as_server_error(error: Exception) -> ServerError:
    """Any failure, as something to tell a client."""
    if not isinstance(error, ServerError):
        error = ServerError(f"{type(error).__name__}: {error}", Status.INTERNAL)
    return error.fit_to_send()


class LoadError(Exception):
    """A model, a repository or a flag cannot be used. The message gives the cause and the fix.

    A backend leaves out the model's name, which the repository puts in front.
    """
