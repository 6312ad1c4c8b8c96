import pytest

from gardu_server.core import vault
from gardu_server.core.settings import Settings


def test_a_sealed_value_opens_only_for_its_owner_and_under_any_listed_key(tmp_path):
    def keyed(*keys):
        return Settings(data_dir=tmp_path, encryption_key=",".join(k * 32 for k in keys) or None)

    by_file, by_setting = (vault.seal(keyed(*keys), "me", {"a": "b"}) for keys in ("", "1"))
    assert (tmp_path / "encryption.key").stat().st_mode & 0o777 == 0o600
    for sealed in by_file, by_setting:
        assert vault.unseal(keyed("2", "1"), "me", sealed) == {"a": "b"}
    for settings, owner in (keyed("2"), "me"), (keyed("1"), "you"):
        with pytest.raises(vault.Locked):
            vault.unseal(settings, owner, by_setting)
