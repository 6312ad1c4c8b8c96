"""The client's `transfers`: imports, exports and copies that the server carries out."""

import time
from collections.abc import Callable, Iterator, Sequence

from gardu.client.transport import Transport, patiently
from gardu.client.transport import path as route
from gardu.models import VolumeTransfer

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1.0


class TransferClient:
    def __init__(self, http: Transport) -> None:
        self._http = http

    def start_import(
        self,
        name: str,
        path: str,
        source: str,
        *,
        secrets: Sequence[str] = (),
        endpoint: str | None = None,
        region: str | None = None,
        sha256: str | None = None,
        snapshot: str | None = None,
        keep_folder_name: bool = False,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        idempotency_key: str | None = None,
    ) -> VolumeTransfer:
        """Bring a file to `path` in the volume `name`, or what a folder holds to below it.

        `source` is `https://…`, `s3://…`, `hf://…`, or `NAME:/path` in a volume, in
        `JOB_ID.outputs` or in `JOB_ID.checkpoints`.
        """
        return self._http.post(
            VolumeTransfer,
            route("/v1/volumes/{}/imports", name),
            idempotency_key,
            path=path,
            source=source,
            secrets=secrets,
            endpoint=endpoint,
            region=region,
            sha256=sha256,
            keep_folder_name=keep_folder_name,
            snapshot=snapshot,
            include=include,
            exclude=exclude,
        )

    def start_export(
        self,
        name: str,
        path: str,
        target: str,
        *,
        secrets: Sequence[str] = (),
        endpoint: str | None = None,
        region: str | None = None,
        snapshot: str | None = None,
        include: Sequence[str] = (),
        exclude: Sequence[str] = (),
        idempotency_key: str | None = None,
    ) -> VolumeTransfer:
        """Write the file at `path` to `s3://…`, or what a folder holds to below that prefix."""
        return self._http.post(
            VolumeTransfer,
            route("/v1/volumes/{}/exports", name),
            idempotency_key,
            path=path,
            target=target,
            secrets=secrets,
            endpoint=endpoint,
            region=region,
            snapshot=snapshot,
            include=include,
            exclude=exclude,
        )

    def get(self, transfer_id: str) -> VolumeTransfer:
        return self._http.get(VolumeTransfer, route("/v1/transfers/{}", transfer_id))

    def list(
        self, *, volume: str | None = None, limit: int | None = None
    ) -> Iterator[VolumeTransfer]:
        """Newest first."""
        return self._http.items(VolumeTransfer, "/v1/transfers", limit, volume=volume)

    def cancel(self, transfer_id: str) -> VolumeTransfer:
        """The files that have arrived stay."""
        return self._http.post(VolumeTransfer, route("/v1/transfers/{}/cancel", transfer_id))

    def wait(
        self, transfer_id: str, *, on_progress: Callable[[VolumeTransfer], None] | None = None
    ) -> VolumeTransfer:
        """Return it once it has ended, in whichever state."""
        pause_seconds = _FIRST_PAUSE_SECONDS
        while True:
            transfer = patiently(lambda: self.get(transfer_id))
            if on_progress:
                on_progress(transfer)
            if transfer.finished_at:
                return transfer
            time.sleep(pause_seconds)
            pause_seconds = min(1.5 * pause_seconds, _LONGEST_PAUSE_SECONDS)
