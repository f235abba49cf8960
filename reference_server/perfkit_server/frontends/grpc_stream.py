"""One ModelStreamInfer call: many requests in, and their responses out as they come."""

import functools

from perfkit_server.errors import as_server_error
from perfkit_server.frontends import grpc_codec
from perfkit_server.frontends.exchange import Exchange
from perfkit_server.inference import InferRequest, InferResponse
from perfkit_server.model import Model
from perfkit_server.scheduling.job import Job
from perfkit_server.server import Server
from perfkit_server.tensors import Buffer
from perfkit_server.transport.grpc_call import GrpcCall


class InferenceStream:
    def __init__(self, server: Server, call: GrpcCall) -> None:
        self._server, self._call = server, call
        self._ends_on_error = call.headers.get(b"triton_grpc_error") == b"true"
        self._in_flight: dict[InferRequest, tuple[Model, Job]] = {}
        self._all_read = False

    def on_message(self, message: Buffer) -> None:
        header, raw_inputs = grpc_codec.parse_request(message)
        try:
            exchange = grpc_codec.read_request(self._server, header, raw_inputs)
            model, request = exchange.model, exchange.request
            request.message_bytes = len(message)
            deliver = functools.partial(self._on_response, exchange)
            job = self._server.submit(model, request, deliver, self._call.connection)
            self._in_flight[request] = model, job
        except Exception as error:
            self._call.send(grpc_codec.write_stream_error(header.id, as_server_error(error), None))

    def on_end(self) -> None:
        self._all_read = True
        self._finish_if_done()

    def on_cancel(self) -> None:
        for model, job in list(self._in_flight.values()):
            model.cancel(job)

    def _on_response(self, exchange: Exchange, response: InferResponse) -> None:
        if response.final:
            self._in_flight.pop(exchange.request, None)
        if not self._call.is_open:
            return
        failure: Exception | None = response.error
        is_empty_final = exchange.model.decoupled and response.final and not response.outputs
        if not failure and (exchange.wants_empty_final or not is_empty_final):
            try:
                self._call.send(grpc_codec.write_stream_response(exchange, response))
            except Exception as error:
                failure = error
        if failure and self._ends_on_error:
            self._call.abort(as_server_error(failure))
        elif failure:
            request_id, safe = exchange.request.id, as_server_error(failure)
            self._call.send(grpc_codec.write_stream_error(request_id, safe, response.final))
        self._finish_if_done()

    def _finish_if_done(self) -> None:
        if self._all_read and not self._in_flight:
            self._call.finish()
