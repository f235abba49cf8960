"""Outputs that honest noise can change a lot: labels, top-k lists, boxes and text."""

import re
from collections.abc import Sequence

import numpy as np

from perfkit.tensors import DTYPES, FLOAT_TYPES, Tensor
from perfkit.verify.rows import Row, finite
from perfkit.workload.payloads import Payload

_BOX_NAME = re.compile(r"box|detection|keypoint|(?<![a-z])(dets|rois)(?![a-z])", re.IGNORECASE)
_LABEL_NAME = re.compile(
    r"label|class|ind(ex|ices)|top|count|(?<![a-z])(idx|ids?)(?![a-z])", re.IGNORECASE
)
_BOX_WIDTHS = range(4, 8)
_ROWS_LOOKED_AT = 64
# Beyond these, a float has no room for a fraction, so whole numbers tell nothing.
_LARGEST_LABEL = {"FP16": 1024, "BF16": 128, "FP32": 2**20, "FP64": 2**20}

_MANY_ELEMENTS = 8
_SEVERAL_ELEMENTS = 4
_MANY_TEXT_BYTES = 20
_WIDER_THAN_ANY_VOCABULARY = 2**20


def is_discrete(name: str, rows: Sequence[Row], payload: Payload) -> bool:
    datatype = rows[0].datatype
    is_list_of_boxes = all(len(row.shape) == 2 and row.shape[1] in _BOX_WIDTHS for row in rows)
    if datatype not in FLOAT_TYPES or is_list_of_boxes or _BOX_NAME.search(name):
        return True
    numbers = finite(np.concatenate([row.numbers()[:1024] for row in rows[:_ROWS_LOOKED_AT]]))
    if (numbers % 1).any() or abs(numbers).max(initial=0) > _LARGEST_LABEL[datatype]:
        return False
    # Whole numbers in a float are labels, unless they are plain arithmetic on whole numbers.
    return bool(_LABEL_NAME.search(name)) or any(map(_has_fractions, payload.request.inputs))


def _has_fractions(tensor: Tensor) -> bool:
    if tensor.datatype not in FLOAT_TYPES:
        return False
    numbers = np.frombuffer(tensor.data, DTYPES[tensor.datatype])[:1024].astype(float)
    return bool((finite(numbers) % 1).any())


def cannot_flip_into(own: Row, other: Row, distinct_share: float, value_span: float) -> bool:
    """Whether noise could never turn `own` into exactly `other`.

    `distinct_share` is the share of inputs whose answer no other input has.
    """
    ours, theirs = own.numbers(), other.numbers()
    common = min(len(ours), len(theirs))
    differing = int((ours[:common] != theirs[:common]).sum()) + abs(len(ours) - len(theirs))
    if own.datatype == "BYTES":
        return differing >= _MANY_TEXT_BYTES and distinct_share >= 0.9
    if differing >= _MANY_ELEMENTS:
        return True
    if distinct_share < 0.9:
        return False
    if value_span > _WIDER_THAN_ANY_VOCABULARY:  # A hash or a checksum, not a label.
        return common > 0 and abs(ours[:common] - theirs[:common]).max() > value_span / 100
    return differing >= _SEVERAL_ELEMENTS and np.isin(theirs, ours).mean() < 0.5
