import pytest

from stretto import UsageError
from stretto.cli.inputs import MAX_INPUT_BYTES, read_budget, read_context, read_input


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.md", b"\xef\xbb\xbfcaf\xc3\xa9\r\ntwo\r\n", "café\ntwo\n"),
        ("a.txt", b'{"n": 1}', '{"n": 1}'),
        ("A.JSON", b'\xef\xbb\xbf{\r\n"n": 1}', {"n": 1}),
        ("a.json", b"0", 0),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    assert read_input(None, tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.md", "ok\ncafé".encode("cp1252"), "a.md, line 2: this is not UTF-8"),
        ("a.md", "no mark".encode("utf-16-le"), "not UTF-8"),
        ("a.md", b" \n", "is empty"),
        ("a.json", b'{\n"n": 1,}', "line 2"),
        ("a.json", b'{"n": NaN}', "NaN is not JSON"),
        ("a.json", b'{"n": 1, "n": 2}', 'key "n" has two values'),
        pytest.param("a.json", b"[" * 150 + b"]" * 150, "100 levels", id="deep"),
        pytest.param("a.json", b"[" * 100_000, "100 levels", id="bottomless"),
    ],
)
def test_a_file_that_can_t_be_read_says_why(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UsageError, match=message):
        read_input(None, tmp_path / name)


def test_an_input_over_the_limit_is_refused_unread(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(MAX_INPUT_BYTES * 1000)
    with pytest.raises(UsageError, match="over the 32 MB"):
        read_input(None, tmp_path / "huge")


def test_arguments_that_make_no_sense_are_refused(tmp_path):
    for read, message in [
        (lambda: read_input("text", tmp_path), "not both"),
        (lambda: read_input(None, tmp_path / "gone"), "No such file"),
        (lambda: read_input("text", None, [tmp_path]), "is not a file"),
        (lambda: read_context(["tenant"]), "KEY=VALUE"),
        (lambda: read_budget(float("nan"), None), "finite"),
        (lambda: read_budget(None, -1), "tokens"),
    ]:
        with pytest.raises(UsageError, match=message):
            read()
