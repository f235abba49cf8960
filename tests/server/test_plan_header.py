import random
import struct

import pytest

from perfkit_server.plan_header import PlanKind, parse_plan_header, read_plan_header


def plan(version, size=100):
    return struct.pack("<4sIQQ4B", b"ftrt", 0, 1, size, *version).ljust(size, b"\0")


def old_plan(number):
    return struct.pack("<4sII", b"ptrt", 0, number).ljust(24, b"\0") + bytes([10, 1, 2, 3])


def wrapped(inner):
    metadata = b'{"task": "detect"}'
    return struct.pack("<I", len(metadata)) + metadata + inner


@pytest.fixture
def read(tmp_path):
    def write_and_read(data):
        (tmp_path / "modèle.plan").write_bytes(data)
        return read_plan_header(tmp_path / "modèle.plan")

    return write_and_read


@pytest.mark.parametrize(
    ("version", "hint"),
    [
        ((8, 6, 1, 6), False),
        ((10, 15, 1, 29), False),
        ((9, 2, 0, 5), True),
        ((11, 4, 0, 106), True),
    ],
)
def test_a_version_is_only_a_hint_where_the_layout_is_unconfirmed(read, version, hint):
    header = read(plan(version))
    assert (header.kind, header.version, header.version_is_hint) == (PlanKind.PLAN, version, hint)
    assert header.version_text == ".".join(map(str, version))
    assert not header.truncated


def test_truncation_is_seen_only_where_the_layout_is_confirmed(read):
    header = read(plan((10, 0, 1, 6))[:60])
    assert (header.truncated, header.file_bytes, header.declared_bytes) == (True, 60, 100)
    assert read(plan((10, 0, 1, 6))[:10]).truncated
    assert not read(plan((11, 0, 1, 6))[:60]).truncated


def test_nonsense_is_not_reported_as_a_version(read):
    assert read(plan((200, 1, 1, 1))).version is None


@pytest.mark.parametrize(("number", "guess"), [(213, "8.4"), (211, None)])
def test_an_old_plan_gives_at_most_a_guess(read, number, guess):
    header = read(old_plan(number))
    assert (header.kind, header.format_number) == (PlanKind.OLD_PLAN, number)
    assert (header.version_text, header.version_is_hint) == (guess, guess is not None)


def test_a_wrapped_plan_is_read_past_its_metadata(read):
    data = wrapped(plan((10, 3, 0, 26)))
    header = read(data)
    assert (header.kind, header.version_text) == (PlanKind.WRAPPED_PLAN, "10.3.0.26")
    assert data[header.offset :].startswith(b"ftrt")
    assert (header.truncated, header.declared_bytes) == (False, len(data))
    assert read(data[:-1]).truncated


@pytest.mark.parametrize(
    ("data", "kind"),
    [
        (b"version https://git-lfs.github.com/spec/v1\nsize 5\n", PlanKind.LFS_POINTER),
        (b"NLYM" + bytes(40), PlanKind.SAFETY_PLAN),
        (b"", PlanKind.NOT_A_PLAN),
        (b"\x08\x08\x12\x07pytorch", PlanKind.NOT_A_PLAN),
        (wrapped(b"something else"), PlanKind.NOT_A_PLAN),
    ],
)
def test_other_files_under_a_plans_name(read, data, kind):
    header = read(data)
    assert (header.kind, header.version) == (kind, None)


def test_damaged_headers_never_raise():
    rng = random.Random(0)
    seeds = [plan((10, 3, 0, 26)), old_plan(213), wrapped(plan((8, 6, 1, 6))), wrapped(old_plan(1))]
    kinds = set()
    for _ in range(5000):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randrange(4)):
            data[rng.randrange(len(data))] = rng.randrange(256)
        data = bytes(data[: rng.randrange(len(data) + 20)])
        header = parse_plan_header(data, len(data))
        assert header.file_bytes == len(data)
        assert header.offset <= len(data)
        assert header.version is not None or not header.version_is_hint
        kinds.add(header.kind)
    assert len(kinds) == 4
