from hypothesis import given
from hypothesis import strategies as st

from gardu_agent.supervisor.log_writer import Masker


def byte_strings(alphabet, **sizes):
    return st.text(alphabet, **sizes).map(str.encode)


@given(
    st.lists(byte_strings("ab", min_size=4, max_size=6), min_size=1, max_size=3),
    st.lists(byte_strings("ab\n", max_size=9), max_size=12),
)
def test_no_secret_shows_however_the_output_is_cut(secrets, pieces):
    masker = Masker(secrets)
    shown = b"".join(map(masker.feed, pieces)) + masker.flush()
    whole = b"".join(pieces)
    assert not any(secret in shown for secret in secrets)
    assert shown.count(b"\n") == whole.count(b"\n")
    assert (shown == whole) == (not any(secret in whole for secret in secrets))


def test_only_what_may_be_the_start_of_a_secret_is_held_back():
    masker = Masker([b"sesame", b"melon"])
    pieces = [b"open ses", b"amelon! ", b"ses\n", b"ses"]
    assert [*map(masker.feed, pieces), masker.flush()] == [
        b"open ",
        b"***! ",
        b"ses\n",
        b"",
        b"ses",
    ]


def test_secrets_that_overlap_without_end_are_not_held_without_end():
    masker = Masker([b"abab", b"baba"])
    assert all(masker.feed(b"ab" * 1000) == b"***" for _ in range(3))
    assert masker.flush() == b"***"
