"""Executes an engine with a context, a stream and buffers that belong to one instance."""

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from perfkit_server import cuda
from perfkit_server.backends.base import Stopwatch, TensorInstance
from perfkit_server.backends.signature import Declared, Signature
from perfkit_server.backends.tensorrt.library import Library
from perfkit_server.backends.tensorrt.profiles import Profile, Shape, nearest_profile
from perfkit_server.errors import LoadError, ServerError, Status
from perfkit_server.pbtxt import ModelConfig
from perfkit_server.tensors import NUMPY_TYPES, Array

_SMALLEST_BLOCK_BYTES = 256  # TensorRT wants an address even for an empty tensor.


class _Block:
    """Memory that grows to the largest size yet needed, losing its contents when it does."""

    def __init__(self, allocate: Callable[[int], int], free: Callable[[int], None]) -> None:
        self._allocate, self._free = allocate, free
        self._capacity = self.address = 0

    def reserve(self, byte_size: int) -> int:
        if not self.address or byte_size > self._capacity:
            self.release()
            self._capacity = max(byte_size, _SMALLEST_BLOCK_BYTES)
            self.address = self._allocate(self._capacity)
        return self.address

    def release(self) -> None:
        address, self.address = self.address, 0
        if address:
            self._free(address)


class _Buffer:
    """One tensor, in pinned host memory and, unless TensorRT wants it on the host, on the GPU."""

    def __init__(self, tensor: Declared, on_host: bool) -> None:
        self.dtype = NUMPY_TYPES[str(tensor.datatype)]
        self.shape: Shape = ()
        self.on_host = on_host
        self.pinned = _Block(cuda.malloc_pinned, cuda.free_pinned)
        self.bound = self.pinned if on_host else _Block(cuda.malloc, cuda.free)

    @property
    def byte_size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def host_array(self) -> Array:
        view = cuda.host_view(self.pinned.reserve(self.byte_size), self.byte_size)
        return view.view(self.dtype).reshape(self.shape)

    def upload(self, array: Array, stream: int) -> int:
        self.shape = array.shape
        np.copyto(self.host_array(), array)
        address = self.bound.reserve(self.byte_size)
        if not self.on_host:
            cuda.copy_async(address, self.pinned.address, self.byte_size, stream)
        return address

    def download(self, stream: int) -> None:
        if not self.on_host:
            destination = self.pinned.reserve(self.byte_size)
            cuda.copy_async(destination, self.bound.address, self.byte_size, stream)


class EngineInstance(TensorInstance):
    def __init__(
        self,
        config: ModelConfig,
        library: Library,
        engine: Any,
        signature: Signature,
        profiles: Mapping[int, Profile],
        device: int,
    ) -> None:
        super().__init__(config)
        self._library, self._profiles, self._device = library, profiles, device
        self._scalars = {each.name for each in signature.inputs if not each.dims}
        self._outputs = [each.name for each in signature.outputs]
        self._buffers = {
            each.name: _Buffer(each, engine.get_tensor_location(each.name).name == "HOST")
            for each in (*signature.inputs, *signature.outputs)
        }
        self._allocator = _make_allocator(library.trt, self._buffers)
        self._profile = 0  # Where a new context starts.
        self._running = False
        self._context = engine.create_execution_context()
        if self._context is None:
            raise LoadError(
                f"TensorRT cannot make an execution context: {library.take_errors()}. "
                "If memory ran out, use fewer instances or smaller shapes."
            )
        self._stream = cuda.create_stream()

    def run(
        self, inputs: Mapping[str, Array], outputs: Sequence[str], watch: Stopwatch
    ) -> Mapping[str, Array]:
        self._running = True
        try:
            return self._run(inputs, outputs, watch)
        except cuda.CudaError as error:
            raise ServerError(str(error), Status.INTERNAL) from error
        finally:
            with contextlib.suppress(cuda.CudaError):  # After a failure, copies may be queued.
                cuda.synchronize(self._stream)
            self._running = False

    def _run(
        self, inputs: Mapping[str, Array], outputs: Sequence[str], watch: Stopwatch
    ) -> Mapping[str, Array]:
        cuda.set_device(self._device)
        self._bind_inputs(
            {k: v.reshape(()) if k in self._scalars else v for k, v in inputs.items()}
        )
        self._bind_outputs()
        # Waiting between the three parts costs microseconds, and makes their statistics true.
        cuda.synchronize(self._stream)
        watch.inputs_ready()
        self._require(self._context.execute_async_v3(self._stream), "run the engine")
        cuda.synchronize(self._stream)
        watch.infer_done()
        for name in outputs:
            self._buffers[name].download(self._stream)
        cuda.synchronize(self._stream)
        return {name: np.atleast_1d(self._buffers[name].host_array().copy()) for name in outputs}

    def _bind_inputs(self, inputs: Mapping[str, Array]) -> None:
        context = self._context
        profile = nearest_profile(self._profiles, {k: v.shape for k, v in inputs.items()})
        if profile != self._profile:
            switched = context.set_optimization_profile_async(profile, self._stream)
            self._require(switched, f"switch to profile {profile}")
            self._profile = profile
        for name, array in inputs.items():
            self._require(context.set_input_shape(name, array.shape), f"take the shape of '{name}'")
            address = self._buffers[name].upload(array, self._stream)
            self._require(context.set_tensor_address(name, address), f"bind '{name}'")
        try:
            unset = context.infer_shapes()
        except RuntimeError as error:  # Shapes that are each in range may still not go together.
            raise ServerError(f"TensorRT refuses these shapes: {self._reasons()}") from error
        self._require(not unset, f"run without {', '.join(unset)}")

    def _bind_outputs(self) -> None:
        """All of them, asked for or not, since the engine writes them all."""
        context = self._context
        for name in self._outputs:
            buffer = self._buffers[name]
            buffer.shape = tuple(context.get_tensor_shape(name))
            if -1 in buffer.shape:  # It depends on the data, so TensorRT asks for room as it runs.
                bound = context.set_output_allocator(name, self._allocator)
            else:
                bound = context.set_tensor_address(name, buffer.bound.reserve(buffer.byte_size))
            self._require(bound, f"bind '{name}'")

    def _require(self, succeeded: bool, action: str) -> None:
        """The context returns False where it might have raised."""
        if not succeeded:
            raise ServerError(f"TensorRT could not {action}: {self._reasons()}", Status.INTERNAL)

    def _reasons(self) -> str:
        return self._library.take_errors()

    def close(self) -> None:
        if self._running or self._context is None:  # Freeing would wait for a stuck GPU.
            return
        with contextlib.suppress(cuda.CudaError):
            cuda.set_device(self._device)
            self._context = None
            for buffer in self._buffers.values():
                buffer.pinned.release()
                buffer.bound.release()
            cuda.destroy_stream(self._stream)


def _make_allocator(trt: Any, buffers: Mapping[str, _Buffer]) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        def reallocate_output_async(
            self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            try:
                return buffers[tensor_name].bound.reserve(size)
            except cuda.CudaError:  # An exception would only be printed; null fails the run.
                return 0

        def notify_shape(self, tensor_name: str, shape: Sequence[int]) -> None:
            buffers[tensor_name].shape = tuple(shape)

    return Allocator()
