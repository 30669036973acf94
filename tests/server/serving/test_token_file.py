"""What counts as a token, and when a change to their file counts. A read stands for the clock."""

import os
import resource

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_protos.credentials import CredentialsError, parse_tokens, read_tokens
from carpool_server.serving.token_file import READS_TO_ADMIT, READS_TO_REVOKE, TokenFile

OLD, KEPT, NEW = "old-secret-5e1a90c3", "kept-secret-0b7d=", "new-secret-c2f6e8a41d7b"


@pytest.fixture
def file(tmp_path):
    """Laid out as Kubernetes mounts a secret."""
    (tmp_path / "first").mkdir()
    (tmp_path / "first/tokens").write_text(f"{OLD}\n{KEPT}\n")
    (tmp_path / "..data").symlink_to("first")
    (tmp_path / "tokens").symlink_to("..data/tokens")
    return tmp_path / "tokens"


def after(reads, tokens):
    for _ in range(reads):
        tokens.reread()
    return [token for token in (OLD, KEPT, NEW, NEW[:-2]) if token in tokens]


def swap_secret(file):
    (file.parent / "second").mkdir()
    (file.parent / "second/tokens").write_text(KEPT)
    (file.parent / "..next").symlink_to("second")
    (file.parent / "..next").replace(file.parent / "..data")


@pytest.mark.parametrize(
    ("revoke", "left"),
    [
        (lambda file: file.unlink(), []),
        (lambda file: file.write_text(""), []),
        (lambda file: file.write_text("# none\n"), []),
        (lambda file: file.write_bytes(b"#" * 2**21), []),
        (lambda file: (file.unlink(), file.mkdir()), []),
        (lambda file: (file.unlink(), os.mkfifo(file)), []),
        pytest.param(
            lambda file: file.chmod(0),
            [],
            marks=pytest.mark.skipif(os.geteuid() == 0, reason="root reads anything"),
        ),
        (lambda file: file.write_text(f"two secret words\n{KEPT}"), [KEPT]),
        (lambda file: file.write_bytes(b"caf\xe9\n" + KEPT.encode()), [KEPT]),
        (lambda file: file.write_text(f"#{OLD}\n{OLD} is revoked\n{KEPT}"), [KEPT]),
        (swap_secret, [KEPT]),
    ],
)
def test_every_way_to_revoke(file, revoke, left, caplog):
    tokens = TokenFile(file)
    revoke(file)
    assert after(READS_TO_REVOKE - 1, tokens) == [OLD, KEPT]
    assert not caplog.records
    assert tokens.reread()
    assert after(0, tokens) == after(50, tokens) == left
    assert len(caplog.records) <= 2
    assert not any("secret" in r.getMessage().replace(str(file), "") for r in caplog.records)


def test_a_file_caught_at_any_point_of_a_save_changes_nothing(file, caplog):
    tokens, content = TokenFile(file), f"{NEW}\n{OLD}\n{KEPT}\n"
    for length in range(len(content)):
        file.write_text(content[:length])
        assert after(READS_TO_ADMIT - 1, tokens) == [OLD, KEPT]
        file.write_text(f"{OLD}\n{KEPT}\n")
        tokens.reread()
    file.write_text(content)
    assert after(READS_TO_ADMIT, tokens) == [OLD, KEPT, NEW]
    assert "skipped" not in caplog.text


def test_a_file_that_never_rests_still_revokes(file):
    tokens = TokenFile(file)
    for number in range(READS_TO_REVOKE):
        file.write_text(f"# Written {number} times\n{KEPT}")
        tokens.reread()
    assert after(0, tokens) == [KEPT]


def test_having_no_descriptor_left_revokes_nothing_but_a_change_then_does(file):
    tokens, limits = TokenFile(file), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
    try:
        untouched = after(READS_TO_REVOKE, tokens)
        os.truncate(file, 0)
        emptied = after(READS_TO_REVOKE, tokens)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert (untouched, emptied) == ([OLD, KEPT], [])


@pytest.mark.parametrize(
    "form", ["{}\n{}", "\ufeff{}\r\n{}\r\n", "{}\r{}\r", "# Für uns\n\n {}\t\n{}\u00a0\n\n"]
)
def test_files_as_people_save_them(form):
    assert parse_tokens(form.format(OLD, KEPT).encode()) == ([OLD, KEPT], "")


@pytest.mark.parametrize(
    ("title", "why"),
    [
        ("Tokens", "is too short, at under 16 characters"),
        ("x" * 15, "is too short, at under 16 characters"),
        ("Tokens of the production cluster", "has a space in it"),
        ("Zugangsschlüsselliste", "is not printable ASCII of up to 4,096 characters"),
        ("[production-cluster]", "is a heading"),
        ("production_tokens:", "is a heading"),
        ("=" * 40, "is a heading"),
    ],
)
def test_a_title_is_skipped_and_told_once_by_its_number(file, title, why, caplog):
    file.write_text(f"\n{title}\n{OLD}\n")
    tokens = TokenFile(file)
    assert (after(20, tokens), title in tokens, read_tokens(file).found) == ([OLD], False, [OLD])
    assert caplog.messages == [f"{file}: skipped what is not a token: line 2 {why}"]


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.binary(max_size=40), max_size=4), st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_no_line_hides_a_token_or_lets_in_a_short_one(lines, end):
    found = parse_tokens(end.join([*lines, OLD.encode(), *lines])).found
    assert OLD in found
    assert all(len(token) >= 16 and token.isascii() and " " not in token for token in found)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"\n# none\n", "has no tokens; put one"),
        (b"hunter2\nBearer hunter2", "has no tokens; line 1 is too short.*; line 2 has a space"),
        (b"hunter2\n" * 13, "line 10 .*; and 3 more$"),
        (("hunter2" * 3).encode("utf-16"), "is not UTF-8"),
        (b"a\n" * 2**20, "larger than 1 MiB"),
        (None, "cannot be read: No such file"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_and_not_quoted(tmp_path, content, words):
    if content:
        (tmp_path / "tokens").write_bytes(content)
    with pytest.raises(CredentialsError, match=f"tokens.*{words}") as raised:
        TokenFile(tmp_path / "tokens")
    assert "hunter2" not in str(raised.value)
