"""`gardu login` in a script."""

from typer.testing import CliRunner

from gardu.cli.tree import build
from gardu.client import saved_login


def test_a_key_can_be_piped_in(world, monkeypatch):
    key, saved = world.customer().key, []
    monkeypatch.delenv("GARDU_API_KEY", raising=False)
    monkeypatch.setattr(saved_login, "save", saved.append)

    def login(piped):
        return CliRunner().invoke(build(), ["login", "--url", world.url], input=piped)

    assert "the key is empty" in str(login("").exception)
    assert "Key:" not in login(f"{key}\n").output
    assert saved == [saved_login.Login(world.url, key)]
