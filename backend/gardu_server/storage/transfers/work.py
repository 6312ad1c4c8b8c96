"""Sets up what one transfer needs, by its kind, and carries it out."""

from collections.abc import Callable, Mapping
from contextlib import closing, suppress

from sqlalchemy import select
from sqlalchemy.exc import OperationalError

from gardu_server.core import vault
from gardu_server.storage.transfers import addresses, credentials
from gardu_server.storage.transfers.addresses import Address, HubRepo, S3Prefix, WebFile
from gardu_server.storage.transfers.connections import Connections
from gardu_server.storage.transfers.copying import Copier
from gardu_server.storage.transfers.errors import SourceChanged, Stopped
from gardu_server.storage.transfers.exporting import Exporter
from gardu_server.storage.transfers.importing import Importer
from gardu_server.storage.transfers.models import Transfer
from gardu_server.storage.transfers.run import Run
from gardu_server.storage.transfers.s3_client import S3Client
from gardu_server.storage.transfers.sources.base import Source
from gardu_server.storage.transfers.sources.hub import HubSource
from gardu_server.storage.transfers.sources.s3 import S3Source
from gardu_server.storage.transfers.sources.web import WebSource

_MAX_LISTINGS = 3


def carry_out(run: Run, connect: Callable[[], Connections]) -> None:
    transfer = run.transfer
    if transfer.sealed_url is None:
        _until_source_is_still(lambda: Copier(run).carry_out())
        return
    url = vault.unseal(run.platform.settings, transfer.id, transfer.sealed_url)["url"]
    address = addresses.parse(url)
    with run.platform.read() as tx:
        secrets = credentials.read(tx, transfer.org_id, run.options.secrets)
    with closing(connect()) as way_out:
        if transfer.kind == "export" and isinstance(address, S3Prefix):
            client = S3Client(way_out, run.options, credentials.s3_key(secrets), run.sending)
            _export(run, Exporter(run, client, address))
        else:
            _until_source_is_still(
                lambda: Importer(run, _source(run, way_out, address, secrets)).carry_out()
            )


def _source(run: Run, way_out: Connections, address: Address, secrets: Mapping[str, str]) -> Source:
    match address:
        case WebFile():
            return WebSource(run, way_out, address, credentials.token(secrets))
        case HubRepo():
            return HubSource(run, way_out, address, credentials.token(secrets))
        case S3Prefix():
            client = S3Client(way_out, run.options, credentials.s3_key(secrets), run.sending)
            return S3Source(run, client, address)
    raise TypeError(f"{address.shown} is not outside the platform")


def _export(run: Run, exporter: Exporter) -> None:
    try:
        _until_source_is_still(exporter.carry_out)
    except (Stopped, OperationalError):
        with run.platform.read() as tx:
            will_go_on = tx.scalar(select(Transfer.due_at).filter_by(id=run.transfer.id))
        if not will_go_on:
            exporter.abort_upload()
        raise
    except Exception:
        exporter.abort_upload()
        raise
    exporter.abort_upload()  # Of a file that was removed while another worker had it.


def _until_source_is_still(work: Callable[[], None]) -> None:
    for _ in range(_MAX_LISTINGS - 1):
        with suppress(SourceChanged):
            return work()
    return work()
