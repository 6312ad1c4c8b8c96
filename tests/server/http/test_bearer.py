import pytest

from gardu_server.http.bearer import token_of


@pytest.mark.parametrize(
    ("header", "token"),
    [(b"Bearer k", "k"), (b"bearer  k ", "k"), (b"Bearer", ""), (b"Basic k", ""), (b"k", "")],
)
def test_only_the_bearer_scheme_gives_a_token(header, token):
    assert token_of({"headers": [(b"authorization", header)]}) == token
