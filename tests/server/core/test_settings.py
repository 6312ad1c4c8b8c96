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
        ("REDIS_URL", "http://:secret@redis"),
        ("SMTP_URL", "smtp://me:secret@mail"),
        ("ENCRYPTION_KEY", "secret"),
        ("METRICS_ADDRESS", "localhost:0"),
        ("MIDTRANS_ENVIRONMENT", "staging"),
        ("PUBLIC_URL", "https://example.com/gardu"),
        ("WEBHOOK_ALLOWED_NETWORKS", "10.0.0.0/99"),
    ],
)
def test_a_bad_setting_is_named_without_its_secret(monkeypatch, name, value):
    monkeypatch.setenv(f"GARDU_{name}", value)
    with pytest.raises(InputError, match=f"GARDU_{name}: ") as refusal:
        load_settings()
    assert "secret" not in str(refusal.value)


def test_a_setting_that_another_needs_is_named():
    with pytest.raises(InputError) as refusal:
        load_settings(smtp_url="smtp://mail", oidc_issuer="https://id.example.com")
    assert str(refusal.value).splitlines() == [
        "GARDU_MAIL_FROM: is required with GARDU_SMTP_URL",
        "GARDU_OIDC_CLIENT_ID: is required with GARDU_OIDC_ISSUER",
    ]


def test_settings_are_read_as_operators_write_them(monkeypatch):
    monkeypatch.setenv("GARDU_WEBHOOK_ALLOWED_NETWORKS", "10.0.0.1/8, fd00::/8")
    settings = load_settings(database_url="postgres://db/gardu", public_url="https://example.com/")
    assert list(map(str, settings.webhook_allowed_networks)) == ["10.0.0.0/8", "fd00::/8"]
    assert settings.database_url == "postgresql+psycopg://db/gardu"
    assert settings.public_url == "https://example.com"
