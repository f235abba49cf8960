import pytest

from perfkit.errors import InputError
from perfkit.textfiles import file_stem, printable, read_text


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"]
)
def test_text_reads_the_same_in_any_usual_encoding(tmp_path, encoding):
    (tmp_path / "f").write_bytes("name: café\r\nseed: 1\r\n".encode(encoding))
    assert read_text(tmp_path / "f", 100) == "name: café\nseed: 1\n"


def test_a_file_past_its_limit_is_refused(tmp_path):
    (tmp_path / "f").write_text("x" * 11)
    with pytest.raises(InputError, match="larger than 10 bytes"):
        read_text(tmp_path / "f", 10)


def test_text_cannot_steer_a_terminal():
    assert printable("a\x1b[2J\u202eé\n") == "a\\x1b[2J\\u202eé\n"


@pytest.mark.parametrize(("encoding", "stem"), [("utf-8", "Zoë_s_net"), ("ascii", "Zo_s_net")])
def test_a_file_stem_keeps_the_letters_that_the_locale_can_spell(monkeypatch, encoding, stem):
    monkeypatch.setattr("sys.getfilesystemencoding", lambda: encoding)
    assert file_stem("../Zoë's net", gap="_") == stem
