import pytest

from perfkit.errors import InputError
from perfkit.load.cluster.address import Address
from perfkit.load.cluster.clock import Reading, offset_and_error_ns


@pytest.mark.parametrize(
    ("text", "spelt"),
    [
        ("10.0.0.5:6000", "10.0.0.5:6000"),
        (" load-master.test ", "load-master.test:5557"),
        ("[::1]:6000", "[::1]:6000"),
        ("localhost:0", "localhost:0"),
    ],
)
def test_an_address_is_read_and_spelt_again(text, spelt):
    assert str(Address.parse(text, "--master")) == spelt


@pytest.mark.parametrize("text", ["", ":5557", "5557:", "tcp://a:1", "a:65536", "::1", "a b:1"])
def test_anything_else_is_refused_with_its_flag(text):
    with pytest.raises(InputError, match=r"--listen: .* is not HOST:PORT"):
        Address.parse(text, "--listen")


@pytest.mark.parametrize(("out_ns", "back_ns"), [(500, 500), (0, 1001), (1001, 0)])
def test_the_true_offset_is_within_the_error_however_lopsided_the_link(out_ns, back_ns):
    true_ns = -(10**14)
    delayed = Reading(0, true_ns + 90_000, 100_000)
    quick = Reading(10**6, 10**6 + out_ns + true_ns, 10**6 + out_ns + back_ns)
    offset_ns, error_ns = offset_and_error_ns([delayed, quick, delayed])
    assert abs(offset_ns - true_ns) <= error_ns <= 501
