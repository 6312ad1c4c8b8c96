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
from gardu.spec.destination import Destinations
from gardu.spec.fields import Email, Gigabytes, Name, Note, Rupiah, Seconds, Slug, explain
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


def _domain(text: str) -> str:
    domain = text.strip().lower().removeprefix("*.").rstrip(".")
    label = "[a-z0-9]([a-z0-9-]*[a-z0-9])?"
    if not re.fullmatch(rf"({label}\.)*{label}", domain) or domain[-1].isdigit():
        raise ValueError("must be a domain with no scheme or port, such as gardu-apps.example")
    return domain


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
    model_config = SettingsConfigDict(
        env_prefix="GARDU_", env_ignore_empty=True, frozen=True, use_attribute_docstrings=True
    )

    data_dir: Path = Path(".gardu")
    """The folder for the SQLite file and `encryption.key`, and by default for the store."""
    database_url: Annotated[str, AfterValidator(_database)] | None = Field(None, repr=False)
    """The database, as `postgresql://…`. By default, SQLite in the data folder."""
    redis_url: Annotated[str, AfterValidator(_redis)] | None = Field(None, repr=False)
    """Redis, as `redis://…`. Needed when the servers run as separate processes."""
    encryption_key: Annotated[str, AfterValidator(_long_keys)] | None = Field(None, repr=False)
    """The key for secrets and credentials. By default, `encryption.key` in the data folder. Of
    several keys with commas, the first encrypts and all decrypt."""
    provider_dir: Path = Path("/etc/gardu/providers")
    """The folder with the programs of `command` pools."""
    log_level: str = Field("info", pattern="(?i)^(debug|info|warning|error)$")
    """`debug`, `info`, `warning` or `error`."""
    log_format: str | None = Field(None, pattern="(?i)^(json|text)$")
    """`json` or `text`. By default, text on a terminal and JSON elsewhere."""
    metrics_address: Annotated[str, AfterValidator(_host_and_port)] | None = None
    """The `HOST:PORT` on which this process serves `/metrics` and `/healthz`, with no key."""
    rate_limit_per_second: int = Field(500, ge=0, le=10**6)
    """The requests that one API key may make in a second. 0 means no limit."""
    time_zone: ZoneInfo = ZoneInfo("Asia/Jakarta")
    """The zone in which days and months begin, and an organisation's until it sets its own."""
    region: Slug = "default"
    """The region of the main store, and of a node whose join token names none."""
    store: _Store | None = Field(None, repr=False)
    """The folder or `s3://` bucket for customers' files. By default, the data folder."""
    region_stores: dict[Slug, _Store] = Field({}, repr=False)
    """The stores of other regions, as JSON: `{"batam": "/mnt/batam"}`."""

    hold_seconds: _Period = 600
    """A running job holds enough money for this much time, plus its grace period."""
    meter_interval_seconds: _Period = 60
    """The longest time between two charges of a running job."""
    max_grace_seconds: Seconds = 120
    """The longest `grace_period` that a job may ask for."""
    node_dead_seconds: float = Field(15, ge=1, le=86400)
    """A silent node counts as lost within this time."""
    join_token_seconds: _Period = 3600
    """How long a join token stays valid."""
    queue_timeout_seconds: _Period = 35 * 86400
    """A job fails after waiting this long. The default outlasts a used-up monthly quota."""
    start_timeout_seconds: _Period = 1800
    """The time allowed to launch a job, and again to fetch its code, image, packages and a recipe's
    model. Volumes and checkpoints add 40 seconds for each GB."""
    install_timeout_seconds: _Period = 900
    """The time allowed to pull an image, again to install `requirements`, and again for `setup`."""
    sweep_seconds: _Period = 300
    """How often Gardu looks for, and ends, its machines that the database does not know."""
    telemetry_seconds: float = Field(15, ge=0.1, le=300)
    """The time that one GPU sample covers."""
    telemetry_kept_seconds: _Period = 90 * 86400
    """How long GPU samples and endpoints' request counts are kept."""
    collect_timeout_seconds: _Period = 3600
    """How long the upload of outputs, checkpoints and volume changes may make no progress."""
    undelivered_kept_seconds: _Period = 7 * 86400
    """How long a node keeps the files that it could not deliver."""
    undelivered_rented_seconds: _Period = 3600
    """How long a rented or single-use node keeps the files that it could not deliver."""
    ageing_seconds: _Period = 4 * 86400
    """A job that has waited this long goes before younger jobs."""
    power_idr_per_kwh: float | None = Field(None, gt=0, le=10**6)
    """The electricity price that `gardu buy-or-rent` assumes. By default, PLN's tariff."""
    hub_url: str = Field("https://huggingface.co", pattern=r"^(https?://\S+|none)$")
    """Where the planner reads a model's `config.json`. `none` turns that off."""
    spot_discount_percent: int = Field(50, ge=0, le=100)
    """The spot discount for a GPU type that has no spot price of its own."""
    max_share_multiple: float | None = Field(None, ge=1, le=1024)
    """A job's `cpus` and `memory` may be this many times its GPUs' share. By default, a node's."""
    default_max_cpus: int = Field(64, ge=0, le=10**9)
    """Processors at once in an organisation's jobs with no GPU, unless it has a `max_cpus`."""
    max_restarts: int = Field(5, ge=0, le=1000)
    """How many times a job restarts after faults of the platform."""
    max_replica_crashes: int = Field(5, ge=1, le=1000)
    """An endpoint is stopped when its replicas have failed this many times in a row."""
    cut_off_seconds: Annotated[Seconds, Field(ge=2)] = 600
    """A node stops its jobs when it has not heard from the server for this long."""
    refund_cap_seconds: Seconds = 3600
    """The most running time that is refunded for one fault."""
    refund_daily_cap_idr: Rupiah = 5_000_000
    """The most that one organisation is refunded in a day without an admin's approval."""
    storage_price_idr_per_gb_month: Rupiah = 1500
    """The price of keeping 1 GB for 30 days: in a volume, or over one of the free allowances.
    At 0, the allowances are limits."""
    free_code_gb: Gigabytes = 5
    """How much uploaded code each organisation stores free of charge."""
    free_outputs_gb: Gigabytes = 20
    """How much of its jobs' outputs each organisation stores free of charge."""
    free_checkpoints_gb: Gigabytes = 50
    """How much of its jobs' checkpoints, uploaded or on a shared mount, each stores free."""
    checkpoints_kept_seconds: _Period | None = None
    """If set, uploaded checkpoints are deleted this long after their last job has ended."""
    log_archive_seconds: Seconds = 600
    """This long after a job ends, its log moves from the database to the store."""
    log_kept_seconds: _Period = 90 * 86400
    """How long a job's log is kept after it has moved to the store."""

    seller_name: Name = "Gardu"
    """Your company's name, on documents and in email."""
    seller_address: Note = ""
    """Your company's address, on documents and in email."""
    seller_npwp: tax_ids.Npwp | None = None
    """Your tax number. The Coretax export needs it."""
    seller_nitku: tax_ids.Nitku | None = None
    """Your branch's tax number. By default, the head office's."""
    seller_pkp: bool = False
    """Whether you are registered for VAT (a PKP), and so charge PPN."""
    seller_bank_account: Note | None = None
    """Where customers send transfers: the bank, the number and the holder, on one line."""
    midtrans_server_key: Name | None = Field(None, repr=False)
    """Your Midtrans server key. Without it, every top-up is a bank transfer."""
    midtrans_environment: Annotated[str, AfterValidator(_midtrans)] = "production"
    """`production`, `sandbox`, or the URL of a stand-in."""
    low_balance_seconds: Seconds = 86400
    """Warn a customer whose money will last less than this. 0 means never."""
    smtp_url: Annotated[str, AfterValidator(_smtp)] | None = Field(None, repr=False)
    """The mail server: `smtp+starttls://USER:PASSWORD@HOST`, `smtps://…`, or `smtp://HOST` with no
    password. Without it, email is printed to standard error."""
    mail_from: Email | None = Field(None, validate_default=True)
    """The sender's address. Required with `GARDU_SMTP_URL`."""
    allowed_destinations: Annotated[Destinations, NoDecode] = []
    """Private places that jobs on every node may reach, such as `mirror.internal:443`, with commas
    between them. A pool's `allowed_destinations` adds to them."""
    webhook_allowed_networks: _Networks = []
    """Private networks that every customer's webhooks may reach, such as `10.20.0.0/16`, with
    commas between them."""

    public_url: Annotated[_Address, AfterValidator(_site)] | None = None
    """The dashboard's address, used in links. With `https://`, cookies are `Secure`."""
    app_domain: Annotated[str, AfterValidator(_domain)] | None = None
    """The domain below which each HTTP service and notebook has a host name. Without it, they do
    not open from the dashboard. Under `gardu up`, `localhost`."""
    sign_up: bool = False
    """Whether anyone may sign up and create an organisation."""
    session_seconds: _Period = 7 * 86400
    """How long a sign-in to the dashboard lasts."""
    oidc_issuer: _Address | None = None
    """The URL of the OpenID Connect provider for single sign-on."""
    oidc_client_id: Note | None = Field(None, validate_default=True)
    """Gardu's client id at that provider. Required with `GARDU_OIDC_ISSUER`."""
    oidc_client_secret: Note | None = Field(None, repr=False)
    """Gardu's client secret at that provider."""

    max_body_bytes: _Size = 2**20
    """The largest JSON request body."""
    max_prompt_bytes: _Size = 8 * 2**20
    """The largest request to a model."""
    max_upload_bytes: _Size = 2 * 2**30
    """The largest code upload."""
    max_unpacked_bytes: _Size = 8 * 2**30
    """The largest size of uploaded code once it is unpacked."""
    max_log_bytes: _Size = 128 * 2**20
    """The largest log of one job. Its nodes share this evenly."""
    max_output_bytes: _Size = 4 * 2**40
    """The largest total size of one job's outputs."""
    max_output_files: _Size = 5_000_000
    """The most output files of one job."""
    max_volume_files: _Size = 2_000_000
    """The most files in one volume. It can have as many folders."""
    max_checkpoint_bytes: _Size = 8 * 2**40
    """The largest total size of one job's checkpoints in the store."""

    @field_validator("seller_nitku")
    @classmethod
    def _belongs_to_npwp(cls, nitku: str | None, given: ValidationInfo) -> str | None:
        return nitku and tax_ids.whole_nitku(given.data.get("seller_npwp"), nitku)

    @field_validator("app_domain")
    @classmethod
    def _keeps_origins_apart(cls, domain: str | None, given: ValidationInfo) -> str | None:
        if domain is None or "public_url" not in given.data:
            return domain
        public = urlsplit(given.data["public_url"] or "")
        if not public.hostname:
            raise ValueError("needs GARDU_PUBLIC_URL, whose scheme and port its hosts have too")
        if public.hostname.endswith(f".{domain}"):
            raise ValueError("must not have the dashboard's host below it; use another domain")
        if public.scheme != "https" and domain != "localhost":
            raise ValueError("needs an https:// GARDU_PUBLIC_URL, to keep its hosts' cookies apart")
        return domain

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
