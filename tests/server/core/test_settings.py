import pytest

from gardu import InputError
from gardu_server.core.settings import load_settings


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HOLD_SECONDS", "soon"),
        ("TIME_ZONE", "Mars/Olympus"),
        ("DATABASE_URL", "mysql://me:secret@db"),
        ("DATABASE_URL", "postgresql://me:pw@db:secret/gardu"),
        ("REDIS_URL", "redis://:secret/x@redis/0"),
    ],
)
def test_a_bad_setting_is_named_without_its_secret(monkeypatch, name, value):
    monkeypatch.setenv(f"GARDU_{name}", value)
    with pytest.raises(InputError, match=f"GARDU_{name}: ") as refusal:
        load_settings()
    assert "secret" not in str(refusal.value)
