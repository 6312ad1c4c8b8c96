"""Server settings. Each is a `GARDU_*` environment variable."""

import re
from ipaddress import IPv4Network, IPv6Network, ip_network
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import parse_qs, urlsplit
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict, SettingsError

from gardu.errors import InputError
from gardu.spec.fields import Email, Name, Note, Rupiah, Seconds, Slug, explain
from gardu_server.core import tax_ids


def _parsable(url: str) -> str:
    """The error does not repeat the URL, which may hold a password."""
    try:
        parts = urlsplit(url)
        _ = parts.port
    except ValueError:
        parts = None
    if parts is None or "@" in parts.path + parts.fragment:
        raise ValueError("is not a URL; percent-encode any '/', '#' or '?' in its password")
    return url


def _store(address: str) -> str:
    if "://" not in address:
        return address
    parts = urlsplit(_parsable(address))
    unknown_options = parse_qs(parts.query).keys() - {"endpoint", "region"}
    if parts.scheme != "s3" or not parts.hostname or unknown_options:
        raise ValueError("must be a folder, or s3://KEY:SECRET@bucket/prefix?endpoint=URL&region=R")
    return address


def _address(url: str) -> str:
    url = url.strip()
    parts = urlsplit(_parsable(url))
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.query or parts.fragment:
        raise ValueError("must be a URL such as https://gardu.example.com")
    return url


def _site(url: str) -> str:
    if urlsplit(url).path.strip("/"):
        raise ValueError("must have no path; give the dashboard a host name of its own")
    return url.rstrip("/")


def _database(url: str) -> str:
    scheme, _, rest = url.partition("://")
    if scheme not in ("sqlite", "postgres", "postgresql", "postgresql+psycopg"):
        raise ValueError("must start with postgresql:// or sqlite:///")
    return url if scheme == "sqlite" else _parsable(f"postgresql+psycopg://{rest}")


def _redis(url: str) -> str:
    if not url.startswith(("redis://", "rediss://")):
        raise ValueError("must start with redis:// or rediss://")
    return _parsable(url)


def _smtp(url: str) -> str:
    parts = urlsplit(_parsable(url))
    if parts.scheme not in ("smtp", "smtp+starttls", "smtps") or not parts.hostname:
        raise ValueError("must be smtp+starttls://USER:PASSWORD@HOST, smtps://… or smtp://HOST")
    if parts.scheme == "smtp" and parts.username:
        raise ValueError("would send the password in the clear; use smtp+starttls:// or smtps://")
    return url


def _host_and_port(address: str) -> str:
    found = re.fullmatch(r"(\[[0-9a-fA-F:]+\]|[\w.-]+):([0-9]{1,5})", address.strip())
    if not (found and 0 < int(found[2]) < 2**16):
        raise ValueError("must be a host and a port, such as 127.0.0.1:9470")
    return found[0]


def _long_keys(keys: str) -> str:
    if min(len(key.strip()) for key in keys.split(",")) < 32:
        raise ValueError("needs 32 characters or more; make one with 'openssl rand -hex 32'")
    return keys


def _midtrans(name: str) -> str:
    tidy = name.strip().lower()
    if tidy.startswith(("http://", "https://")):
        return _parsable(name.strip())
    if tidy not in ("production", "sandbox"):
        raise ValueError("must be production, sandbox, or the URL of a stand-in")
    return tidy


def _networks(given: object) -> object:
    if not isinstance(given, str):
        return given
    return [ip_network(text, strict=False) for text in re.findall(r"[^\s,;\[\]'\"]+", given)]


_REQUIRED_WITH = {"mail_from": "smtp_url", "oidc_client_id": "oidc_issuer"}
_Networks = Annotated[list[IPv4Network | IPv6Network], NoDecode, BeforeValidator(_networks)]
_Address = Annotated[str, AfterValidator(_address)]
_Store = Annotated[str, Field(min_length=1), AfterValidator(_store)]
_Period = Annotated[Seconds, Field(ge=1)]
_Size = Annotated[int, Field(ge=1)]


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="GARDU_", env_ignore_empty=True, frozen=True)

    data_dir: Path = Path(".gardu")
    database_url: Annotated[str, AfterValidator(_database)] | None = Field(None, repr=False)
    redis_url: Annotated[str, AfterValidator(_redis)] | None = Field(None, repr=False)
    encryption_key: Annotated[str, AfterValidator(_long_keys)] | None = Field(None, repr=False)
    provider_dir: Path = Path("/etc/gardu/providers")
    log_level: str = Field("info", pattern="(?i)^(debug|info|warning|error)$")
    log_format: str | None = Field(None, pattern="(?i)^(json|text)$")
    metrics_address: Annotated[str, AfterValidator(_host_and_port)] | None = None
    rate_limit_per_second: int = Field(500, ge=0, le=10**6)
    time_zone: ZoneInfo = ZoneInfo("Asia/Jakarta")
    region: Slug = "default"
    store: _Store | None = Field(None, repr=False)
    region_stores: dict[Slug, _Store] = Field({}, repr=False)

    hold_seconds: _Period = 600
    meter_interval_seconds: _Period = 60
    max_grace_seconds: Seconds = 120
    node_dead_seconds: float = Field(15, ge=1, le=86400)
    join_token_seconds: _Period = 3600
    queue_timeout_seconds: _Period = 35 * 86400
    start_timeout_seconds: _Period = 1800
    install_timeout_seconds: _Period = 900
    sweep_seconds: _Period = 300
    telemetry_seconds: float = Field(15, ge=0.1, le=300)
    telemetry_kept_seconds: _Period = 90 * 86400
    collect_timeout_seconds: _Period = 3600
    undelivered_kept_seconds: _Period = 7 * 86400
    undelivered_rented_seconds: _Period = 3600
    ageing_seconds: _Period = 4 * 86400
    power_idr_per_kwh: float | None = Field(None, gt=0, le=10**6)
    hub_url: str = Field("https://huggingface.co", pattern=r"^(https?://\S+|none)$")
    spot_discount_percent: int = Field(50, ge=0, le=100)
    max_restarts: int = Field(5, ge=0, le=1000)
    max_replica_crashes: int = Field(5, ge=1, le=1000)
    cut_off_seconds: Annotated[Seconds, Field(ge=2)] = 600
    refund_cap_seconds: Seconds = 3600
    refund_daily_cap_idr: Rupiah = 5_000_000
    storage_price_idr_per_gb_month: Rupiah = 1500
    checkpoints_kept_seconds: _Period = 7 * 86400
    log_archive_seconds: Seconds = 600
    log_kept_seconds: _Period = 90 * 86400

    seller_name: Name = "Gardu"
    seller_address: Note = ""
    seller_npwp: tax_ids.Npwp | None = None
    seller_nitku: tax_ids.Nitku | None = None
    seller_pkp: bool = False
    seller_bank_account: Note | None = None
    midtrans_server_key: Name | None = Field(None, repr=False)
    midtrans_environment: Annotated[str, AfterValidator(_midtrans)] = "production"
    low_balance_seconds: Seconds = 86400
    smtp_url: Annotated[str, AfterValidator(_smtp)] | None = Field(None, repr=False)
    mail_from: Email | None = Field(None, validate_default=True)
    webhook_allowed_networks: _Networks = []

    public_url: Annotated[_Address, AfterValidator(_site)] | None = None
    sign_up: bool = False
    session_seconds: _Period = 7 * 86400
    oidc_issuer: _Address | None = None
    oidc_client_id: Note | None = Field(None, validate_default=True)
    oidc_client_secret: Note | None = Field(None, repr=False)

    max_body_bytes: _Size = 2**20
    max_prompt_bytes: _Size = 8 * 2**20
    max_upload_bytes: _Size = 2 * 2**30
    max_unpacked_bytes: _Size = 8 * 2**30
    max_log_bytes: _Size = 128 * 2**20
    max_output_bytes: _Size = 4 * 2**40
    max_output_files: _Size = 5_000_000
    max_volume_files: _Size = 100_000
    max_checkpoint_bytes: _Size = 8 * 2**40

    @field_validator("seller_nitku")
    @classmethod
    def _belongs_to_npwp(cls, nitku: str | None, given: ValidationInfo) -> str | None:
        return nitku and tax_ids.whole_nitku(given.data.get("seller_npwp"), nitku)

    @field_validator(*_REQUIRED_WITH)
    @classmethod
    def _is_given_if_required(cls, value: str | None, given: ValidationInfo) -> str | None:
        other = _REQUIRED_WITH[str(given.field_name)]
        if value is None and given.data.get(other):
            raise ValueError(f"is required with GARDU_{other.upper()}")
        return value


def load_settings(**flags: Any) -> Settings:
    """Read the environment; a flag that is not None wins over it."""
    try:
        return Settings(**{name: value for name, value in flags.items() if value is not None})
    except SettingsError:
        raise InputError(
            'GARDU_REGION_STORES: must be JSON, such as {"batam": "/mnt/batam"}'
        ) from None
    except ValidationError as error:
        problems = map(explain, error.errors())
        lines = (f"GARDU_{path[0].upper()}: {message}" for path, message in problems)
        raise InputError("\n".join(lines)) from None
