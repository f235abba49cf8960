"""Optimization profiles: the range of shapes that an engine takes for each dynamic input."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from perfkit_server.backends.signature import Declared
from perfkit_server.errors import LoadError, ServerError
from perfkit_server.pbtxt import ModelConfig
from perfkit_server.tensors import shape_text

Shape = tuple[int, ...]


class ShapeRange(NamedTuple):
    smallest: Shape
    tuned: Shape
    largest: Shape

    def holds(self, shape: Shape) -> bool:
        return len(shape) == len(self.tuned) and all(
            low <= size <= high
            for low, size, high in zip(self.smallest, shape, self.largest, strict=True)
        )


Profile = dict[str, ShapeRange]

SHAPE_PARAMETERS = ("min_shapes", "opt_shapes", "max_shapes")
_SHAPE = re.compile(r"\s*(\S.*?)\s*:\s*(\d{1,10}(?:\s*x\s*\d{1,10})*)\s*", re.IGNORECASE)


def profiles_to_build(
    config: ModelConfig, parameters: Mapping[str, str], inputs: Sequence[Declared]
) -> list[Profile]:
    """From the parameters or, where only the batch varies, from the config."""
    dynamic = {each.name: each.dims for each in inputs if each.dims and -1 in each.dims}
    if not any(key in parameters for key in SHAPE_PARAMETERS):
        return [{name: _default_range(config, name, dims) for name, dims in dynamic.items()}]
    columns = [_parse(parameters, key, dynamic) for key in SHAPE_PARAMETERS]
    if len({len(column) for column in columns}) > 1:
        raise LoadError(f"{', '.join(SHAPE_PARAMETERS)} must each list as many profiles.")
    profiles = [
        {name: ShapeRange(low[name], tuned[name], high[name]) for name in dynamic}
        for low, tuned, high in zip(*columns, strict=True)
    ]
    for profile in profiles:
        for name, shapes in profile.items():
            if not shapes.holds(shapes.tuned):
                raise LoadError(f"opt_shapes of '{name}' must lie between its min and max shapes.")
    return profiles


def _default_range(config: ModelConfig, name: str, dims: Shape) -> ShapeRange:
    entry = next((each for each in config.input if each.name == name), None)
    given = dims[config.max_batch_size > 0 :]
    if entry is not None:
        given = tuple(entry.reshape.shape if entry.HasField("reshape") else entry.dims)
    if -1 in given or (entry is not None and entry.allow_ragged_batch):
        raise LoadError(
            f"input '{name}' has the variable shape {shape_text(dims)}, and TensorRT needs its "
            f"range. Set the parameters {', '.join(SHAPE_PARAMETERS)}, each like "
            f'"{name}:{"x".join(str(abs(size)) for size in dims)}".'
        )
    if not config.max_batch_size:
        return ShapeRange(given, given, given)
    usual = max(config.dynamic_batching.preferred_batch_size, default=config.max_batch_size)
    tuned = min(usual, config.max_batch_size)
    return ShapeRange((1, *given), (tuned, *given), (config.max_batch_size, *given))


def _parse(
    parameters: Mapping[str, str], key: str, dynamic: Mapping[str, Shape]
) -> list[dict[str, Shape]]:
    """trtexec's `a:1x3,b:1x8`, with `;` between profiles."""
    if key not in parameters:
        raise LoadError(f"{key} is missing. Give all of {', '.join(SHAPE_PARAMETERS)}, or none.")
    profiles = []
    for text in parameters[key].split(";"):
        matches = [_SHAPE.fullmatch(part) for part in text.split(",")]
        if not all(matches):
            raise LoadError(f"{key} has '{text}'. Write it like \"ids:1x128,mask:1x128\".")
        pairs = [(m[1], tuple(map(int, re.findall(r"\d+", m[2])))) for m in matches if m]
        if sorted(name for name, _ in pairs) != sorted(dynamic):
            raise LoadError(f"{key} must name each dynamic input once: {', '.join(dynamic)}.")
        for name, shape in pairs:
            dims = dynamic[name]
            if len(shape) != len(dims) or any(d not in (-1, shape[i]) for i, d in enumerate(dims)):
                raise LoadError(
                    f"{key} gives '{name}' the shape {shape_text(shape)}, but the model has "
                    f"{shape_text(dims)}. Include the batch, and keep the fixed sizes."
                )
        profiles.append(dict(pairs))
    return profiles


def engine_profiles(engine: Any, inputs: Sequence[Declared]) -> list[Profile]:
    return [
        {
            each.name: ShapeRange(*map(tuple, engine.get_tensor_profile_shape(each.name, index)))
            for each in inputs
            if -1 in (each.dims or ())
        }
        for index in range(engine.num_optimization_profiles)
    ]


def largest_batch(profiles: Mapping[int, Profile]) -> int:
    return max(
        min((shapes.largest[0] for shapes in profile.values()), default=0)
        for profile in profiles.values()
    )


def nearest_profile(profiles: Mapping[int, Profile], shapes: Mapping[str, Shape]) -> int:
    """Of the profiles that take these shapes, the one tuned for the nearest, as Triton chooses."""
    distances = {
        index: sum(
            abs(size - tuned)
            for name, limits in profile.items()
            for size, tuned in zip(shapes[name], limits.tuned, strict=True)
        )
        for index, profile in profiles.items()
        if all(limits.holds(shapes[name]) for name, limits in profile.items())
    }
    if distances:
        return min(distances, key=distances.__getitem__)
    misses = [
        f"input '{name}' is {shape_text(shapes[name])}, but profile {index} takes "
        f"{shape_text(limits.smallest)} to {shape_text(limits.largest)}"
        for index, profile in profiles.items()
        for name, limits in profile.items()
        if not limits.holds(shapes[name])
    ]
    raise ServerError(f"the engine was not built for this shape: {'; '.join(misses)}")
