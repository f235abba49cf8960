"""Clears, in bulk and without decoding them, the replies that differ only by noise.

On a GPU nearly every reply differs from its baseline. Such a reply is cleared when everything
around its floats is byte for byte the baseline's, its id is its own, and each row lies so near
its right answer that the full check could only say drift. All others go to the full check.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from perfkit.tensors import DTYPES, FLOAT_TYPES, Array
from perfkit.verify.baseline import Answer, Baseline
from perfkit.verify.values import ValueCheck
from perfkit.verify.verifier import output_key
from perfkit.wire.calls import ID_FORMAT, ID_WIDTH, Reply

_BYTES_AT_ONCE = 512 * 1024  # Stays in the processor's cache.
_DIGIT_VALUES = 10 ** np.arange(ID_WIDTH - 1, -1, -1)
_ANY_FINITE = float(np.finfo(np.float32).max)


class _Span(NamedTuple):
    start: int
    stop: int
    datatype: str
    rows: int
    check: ValueCheck | None  # None where any bytes will do.


class _Layout(NamedTuple):
    size_bytes: int
    header_length: int
    id_offset: int | None
    spans: tuple[_Span, ...]


@dataclass
class Screened:
    cleared: Array
    # By model and output: how many cleared replies drifted, and the largest share of a norm.
    drift: dict[tuple[str, str], tuple[int, float]] = field(default_factory=dict)


def id_offset_of(answer: Answer) -> int | None:
    assert isinstance(answer.result, Reply)
    offset = answer.result.body.find(ID_FORMAT % answer.number)
    return None if offset < 0 else offset


class Screen:
    def __init__(self, baseline: Baseline, sound_payload_ids: list[int]) -> None:
        members: dict[tuple[str, _Layout], list[Answer]] = defaultdict(list)
        for payload_id in sound_payload_ids:
            if layout := _layout_of(baseline, baseline.answers[payload_id]):
                model = baseline.pool.payloads[payload_id].model.name
                members[model, layout].append(baseline.answers[payload_id])
        self._families = [_Family(model, layout, each) for (model, layout), each in members.items()]
        ids = max(baseline.pool.payloads) + 1
        self._family_of, self._place_of = np.full(ids, -1), np.zeros(ids, int)
        for index, answers in enumerate(members.values()):
            own_ids = [answer.payload_id for answer in answers]
            self._family_of[own_ids], self._place_of[own_ids] = index, range(len(answers))

    def clear(self, rows: Array, bodies: Array, offsets: Array) -> Screened:
        """`rows` has the columns payload, number, body_bytes and detail (the header's length)."""
        screened = Screened(np.zeros(len(rows), bool))
        families = self._family_of[rows["payload"]]
        for index in set(families.tolist()) - {-1}:
            family = self._families[index]
            size, header_length = family.layout[:2]
            alike = (
                (families == index)
                & (rows["body_bytes"] == size)
                & (rows["detail"] == header_length)
            )
            chosen, step = np.flatnonzero(alike), max(_BYTES_AT_ONCE // size, 1)
            for start in range(0, len(chosen), step):
                part = chosen[start : start + step]
                replies = _picked(bodies, offsets[part], size)
                places = self._place_of[rows["payload"][part]]
                screened.cleared[part] = family.clear(
                    replies, places, rows["number"][part], screened
                )
        return screened


def _picked(bodies: Array, offsets: Array, size: int) -> Array:
    if offsets[-1] - offsets[0] == size * (len(offsets) - 1):  # End to end, so no copy is needed.
        return bodies[offsets[0] : offsets[-1] + size].reshape(-1, size)
    return np.lib.stride_tricks.sliding_window_view(bodies, size)[offsets]


def _layout_of(baseline: Baseline, answer: Answer) -> _Layout | None:
    assert isinstance(answer.result, Reply)
    payload, body = baseline.pool.payloads[answer.payload_id], answer.result.body
    responses = baseline.verifier.decode(answer.result)
    if payload.model.decoupled or len(responses) != 1:
        return None
    spans, stop = [], len(body)
    for tensor in reversed(responses[0].outputs):  # Both protocols put the data last, in order.
        start = body.rfind(tensor.data, 0, stop)
        if start < 0:
            return None  # JSON, or compressed.
        check = baseline.verifier.value_checks.get(output_key(payload, tensor.name))
        right = check.answers.get(payload.id) if check else None
        if check is None and tensor.datatype != "BYTES":
            spans.append(_Span(start, start + len(tensor.data), tensor.datatype, 1, None))
        elif check and right and tensor.datatype in FLOAT_TYPES and tensor.data:
            is_same_size = sum(len(row.data) for row in right.rows) == len(tensor.data)
            if is_same_size and not check.discrete and not check.settings.exact:
                spans.append(
                    _Span(start, start + len(tensor.data), tensor.datatype, len(right.rows), check)
                )
        stop = start
    layout = _Layout(len(body), answer.result.header_length, id_offset_of(answer), tuple(spans))
    return layout if spans else None


class _Family:
    """Payloads whose replies are laid out alike, with their baselines stacked."""

    def __init__(self, model: str, layout: _Layout, answers: list[Answer]) -> None:
        self.layout = layout
        self._model = model
        is_frame = np.ones(layout.size_bytes, bool)
        for span in layout.spans:
            is_frame[span.start : span.stop] = False
        if layout.id_offset is not None:
            is_frame[layout.id_offset : layout.id_offset + ID_WIDTH] = False
        edges = np.flatnonzero(np.diff(is_frame, prepend=False, append=False)).reshape(-1, 2)
        self._frame = [slice(start, stop) for start, stop in edges]
        bodies = [each.result.body for each in answers if isinstance(each.result, Reply)]
        self._frames = np.stack([np.frombuffer(body, np.uint8)[is_frame] for body in bodies])
        ids = [answer.payload_id for answer in answers]
        self._floats = [_Floats(span, span.check, ids) for span in layout.spans if span.check]

    def clear(self, replies: Array, places: Array, numbers: Array, screened: Screened) -> Array:
        frames = np.concatenate([replies[:, part] for part in self._frame], axis=1)
        cleared: Array = (frames == self._frames[places]).all(axis=1)
        if (at := self.layout.id_offset) is not None:
            digits = numbers[:, None] // _DIGIT_VALUES % 10 + ord("0")
            cleared &= (replies[:, at : at + ID_WIDTH] == digits).all(axis=1)
        with np.errstate(all="ignore"):
            results = [floats.compare(replies, places) for floats in self._floats]
        for is_near, _ in results:
            cleared &= is_near
        for floats, (_, shares) in zip(self._floats, results, strict=True):
            if len(drifted := shares[cleared & (shares > 0)]):
                key = (self._model, floats.check.name)
                count, largest = screened.drift.get(key, (0, 0.0))
                screened.drift[key] = (count + len(drifted), max(largest, float(drifted.max())))
        return cleared


class _Floats:
    """One output's right rows and limits, for each payload of a family."""

    def __init__(self, span: _Span, check: ValueCheck, payload_ids: list[int]) -> None:
        self.check = check
        self._span = span
        self._working_type = np.float64 if span.datatype == "FP64" else np.float32
        answers = [check.answers[each] for each in payload_ids]
        data = b"".join(row.data for answer in answers for row in answer.rows)
        rights = np.frombuffer(data, DTYPES[span.datatype]).reshape(len(answers), span.rows, -1)
        self._rights = rights.astype(self._working_type, copy=False)
        limits = [[check.surely_drift_within(row, a.source) for row in a.rows] for a in answers]
        is_blind = np.array([[check.is_blind(each)] for each in payload_ids])
        self._limits = np.where(is_blind, _ANY_FINITE, limits)
        self._norms = np.where(
            is_blind, np.inf, [list(map(check.norm_of, a.rows)) for a in answers]
        )

    def compare(self, replies: Array, places: Array) -> tuple[Array, Array]:
        """For each reply: whether every row is near, and its largest drift."""
        span = self._span
        values = replies[:, span.start : span.stop].view(DTYPES[span.datatype])
        # The copy aligns the floats, which lie at any offset in a reply.
        gaps: Array = values.astype(self._working_type).reshape(len(replies), span.rows, -1)
        rights = self._rights[places[0], None] if len(places) == 1 else self._rights[places]
        if self.check.settings.has_tolerance:
            is_close = self.check.is_close(gaps, rights).all(axis=(1, 2))
            return np.asarray(is_close), np.zeros(len(replies))
        gaps -= rights
        distances = np.sqrt(np.einsum("ijk,ijk->ij", gaps, gaps))
        is_near = (distances <= self._limits[places]).all(axis=1)
        return is_near, (distances / self._norms[places]).max(axis=1)
