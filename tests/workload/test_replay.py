import gzip
import re

import numpy as np
import pytest

from perfkit.errors import InputError
from perfkit.workload.replay import read_replay
from testbed.pools import model, recipes

SPEC = model({"x": ("FP32", (-1, -1))})
REQUESTS = [
    {"name": "a", "inputs": {"x": [1, 4]}},
    {"name": "b", "dims": {"n": 4}, "inputs": {"x": [1, "n"]}},
]
CLEAN = "time,request,x\n10.5,a,2x8\n10.75,a,1x3\n12,b,\n"


def replayed(tmp_path, content, memory_bytes=10**9, **trace):
    path = tmp_path / "trace"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    scenario, made = recipes(SPEC, requests=REQUESTS, load={"trace": {"file": str(path)} | trace})
    return read_replay(scenario.load.trace, made, None, memory_bytes, seed=0)


def arrivals(replay):
    sent = [replay.mix[group][0] for group in replay.groups]
    return [
        (t / 1e9, r.name, r.extreme_shapes(True)["x"])
        for t, r in zip(replay.times_ns, sent, strict=True)
    ]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        gzip.compress(CLEAN.encode("utf-8-sig")),
        "My trace;;\n\n Time ; Request ; X \n10,5; A ;[2,8]\n10,75;a;1 3\n;;\n12;b;\n",
        'time_ms\trequest\tx\n12000\tb\t\n10500\ta\t"[2, 8]"\n10750\ta\t1X3\n',
        "timestamp,request,x\n2026-01-31T09:00:00Z,a,2x8\n2026-01-31 10:00:00.25+01:00,a,1x3\n"
        "2026-01-31T09:00:01.5,b,\n",
        '{"time": 0, "request": "a", "x": [2, 8]}\n\n'
        '{"time": "250ms", "request": "a", "x": [1, 3]}\n'
        '{"time": 1.5, "request": "b"}\n',
    ],
    ids=["clean", "utf-16", "gzip", "spreadsheet", "unsorted", "dates", "jsonl"],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    expected = [(0, "a", (2, 8)), (0.25, "a", (1, 3)), (1.5, "b", (1, 4))]
    assert arrivals(replayed(tmp_path, content)) == expected


def test_speed_dims_batch_size_and_ignored_columns(tmp_path):
    content = "time,request,n,batch_size,user\n0,b,9,2,u1\n4,b,5,,u2\n"
    replay = replayed(tmp_path, content, speed=4, ignore="user")
    assert arrivals(replay) == [(0, "b", (2, 9)), (1, "b", (1, 5))]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("when,x\n1,1x2\n", "no header names the time column"),
        ("time,reqest\n1,a\n", "Did you mean 'request'?"),
        ("time,x,x\n1,1x2,1x2\n", ":1: 'x' is given twice"),
        ('{"time": 1, "time": 2}', ":1: 'time' is given twice"),
        ("time,x\n1,1x2\n2,[1,2]\n", ":3: '2]' is under no column"),
        ("time,x\n1,1x2\nsoon,1x2\n", ":3: 'soon' is not a number"),
        ('time,x\n"1,000",1x2\n', "could mean"),
        ("time,x\n1,99x2\n", ":2: x: the batch size is 99"),
        ("time,request\n1,c\n", "has no request 'c'"),
        ("time\n1769850000000\n", "time_ms"),
        ("time,x\n", "has no rows"),
    ],
    ids=range(11),
)
def test_a_bad_trace_is_refused_with_its_line(tmp_path, content, expected):
    with pytest.raises(InputError, match=re.escape(expected)):
        replayed(tmp_path, content)


def test_too_many_shapes_are_stood_in_for_within_the_memory_bound(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 2000, 3000)
    content = "time,request,x\n" + "".join(f"{i},a,1x{n}\n" for i, n in enumerate(lengths))
    replay = replayed(tmp_path, content, memory_bytes=200_000)
    assert replay.shapes_in_trace == len(set(lengths)) > len(replay.mix)
    assert sum(recipe.largest_bytes() for recipe, _ in replay.mix) <= 200_000
    sent = np.array([shape[1] for _, _, shape in arrivals(replay)])
    assert abs(sent - lengths).max() < 80
