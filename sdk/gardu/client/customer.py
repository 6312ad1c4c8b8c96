"""The typed client for customers."""

import codecs
import time
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from gardu import models
from gardu.client.admin import AdminClient
from gardu.client.billing import BillingClient
from gardu.client.endpoints import EndpointClient
from gardu.client.schedules import ScheduleClient
from gardu.client.storage import StorageClient
from gardu.client.transport import OnProgress, Transport, body_of, path, patiently
from gardu.client.volume_transfers import TransferClient
from gardu.client.webhooks import WebhookClient
from gardu.errors import ServerUnreachable

if TYPE_CHECKING:
    from gardu.client.job_link import JobLink
    from gardu.client.volumes import VolumeClient
    from gardu.spec.job import JobSpec

_FOLLOW_PATIENCE_SECONDS = 120


class Client:
    """Talks to one Gardu server.

    Without arguments it uses `GARDU_URL` and `GARDU_API_KEY`, then what `gardu login` saved.
    """

    def __init__(
        self, url: str | None = None, api_key: str | None = None, *, timeout_seconds: float = 30
    ) -> None:
        self._http = Transport(url, api_key, timeout_seconds)
        self.url = self._http.url
        self.admin = AdminClient(self._http)
        self.billing = BillingClient(self._http)
        self.webhooks = WebhookClient(self._http)
        self.endpoints = EndpointClient(self._http)
        self.schedules = ScheduleClient(self._http)
        self.storage = StorageClient(self._http)
        self.transfers = TransferClient(self._http)

    @cached_property
    def volumes(self) -> "VolumeClient":
        from gardu.client.volumes import VolumeClient  # Slow to import, like `transfers`.

        return VolumeClient(self._http)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def me(self) -> models.Identity:
        return self._http.get(models.Identity, "/v1/me")

    def upload_code(
        self, folder: str | PathLike[str], *, on_progress: OnProgress | None = None
    ) -> models.Code:
        """Upload a folder, as git would commit it. Give its `id` as a spec's `code`."""
        from gardu.client import transfers  # Slow to import, and most commands move no file.

        return transfers.upload_folder(self._http, Path(folder), on_progress)

    def link_to(self, job_id: str, node: int = 0) -> "JobLink":
        """The way into a running job, for `gardu exec` and its like."""
        from gardu.client.job_link import JobLink  # Slow to import.

        return JobLink(self._http, job_id, node)

    def estimate(self, spec: "JobSpec | Mapping[str, Any]") -> models.Estimate:
        return self._http.call(models.Estimate, "POST", "/v1/estimates", json=body_of(spec))

    def plan(self, request: Mapping[str, Any]) -> models.Plan:
        """How many GPUs, which layout, how long and how many Rupiah."""
        return self._http.call(models.Plan, "POST", "/v1/plans", json=dict(request))

    def buy_or_rent(self, assumptions: Mapping[str, Any]) -> models.BuyOrRent:
        route = "/v1/plans/buy-or-rent"
        return self._http.call(models.BuyOrRent, "POST", route, json=dict(assumptions))

    def submit(
        self, spec: "JobSpec | Mapping[str, Any]", *, idempotency_key: str | None = None
    ) -> models.Job:
        return self._http.call(models.Job, "POST", "/v1/jobs", idempotency_key, json=body_of(spec))

    def job(self, job_id: str) -> models.Job:
        return self._http.get(models.Job, path("/v1/jobs/{}", job_id))

    def jobs(
        self,
        *,
        state: str | None = None,
        sweep_id: str | None = None,
        name: str | None = None,
        id_prefix: str | None = None,
        unfinished: bool = False,
        limit: int | None = None,
    ) -> Iterator[models.Job]:
        """Newest first."""
        filters = {"state": state, "sweep_id": sweep_id, "name": name, "id_prefix": id_prefix}
        return self._http.items(
            models.Job, "/v1/jobs", limit, unfinished=unfinished or None, **filters
        )

    def cancel(self, job_id: str) -> models.Job:
        return self._http.post(models.Job, path("/v1/jobs/{}/cancel", job_id))

    def events(self, job_id: str) -> Iterator[models.JobEvent]:
        """Oldest first."""
        return self._http.items(models.JobEvent, path("/v1/jobs/{}/events", job_id))

    def software(self, job_id: str) -> models.Software:
        """The versions that it ran with."""
        return self._http.get(models.Software, path("/v1/jobs/{}/software", job_id))

    def wait(self, job_id: str, *, timeout_seconds: float | None = None) -> models.Job:
        """Return the job once it has ended, with its final bill, or raise `TimeoutError`."""
        began = time.monotonic()
        while (job := self.job(job_id)).state not in models.FINAL_STATES:
            waited_seconds = time.monotonic() - began
            if timeout_seconds is not None and waited_seconds > timeout_seconds:
                raise TimeoutError(f"{job_id} is still {job.state} after {timeout_seconds:g} s")
            time.sleep(min(0.05 + waited_seconds / 20, 2))
        return job

    def logs(
        self,
        job_id: str,
        *,
        follow: bool = False,
        offset: int = 0,
        tail: int | None = None,
        node: int | None = None,
    ) -> Iterator[str]:
        """Yield the log in pieces: all of it, or one `node`'s lines, or the last `tail` of them.

        `offset` skips that many bytes. With `follow`, go on until the job has ended, resuming if
        the connection drops.
        """
        route = path("/v1/jobs/{}/logs", job_id)
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        has_connected = False
        follow_next = follow
        beginning: dict[str, object] = {"tail": tail}
        while True:
            try:
                params = {"follow": follow_next, "offset": offset, "node": node, **beginning}
                with self._http.stream("GET", route, params=params, timeout=60) as response:
                    has_connected = True
                    # The log grows, so its last lines would be others at the next request.
                    beginning = {"start": response.headers.get("Gardu-Log-Start")}
                    for piece in response.iter_bytes():
                        offset += len(piece)
                        yield decoder.decode(piece)
                if not follow_next:
                    return
                # A proxy can end a stream early, so only a read after the job's end is the last.
                follow_next = self.job(job_id).state not in models.FINAL_STATES
            except ServerUnreachable:
                if not (follow and has_connected):
                    raise
                time.sleep(0.2)
                patiently(lambda: self.job(job_id), _FOLLOW_PATIENCE_SECONDS)

    def outputs(self, job_id: str) -> Iterator[models.Output]:
        return self._http.items(models.Output, path("/v1/jobs/{}/outputs", job_id))

    def undelivered(self, job_id: str) -> Iterator[models.Undelivered]:
        """The nodes that keep files which passed a limit or could not be stored."""
        return self._http.items(models.Undelivered, path("/v1/jobs/{}/undelivered", job_id))

    def download(
        self, job_id: str, folder: str | PathLike[str], *, on_progress: OnProgress | None = None
    ) -> list[Path]:
        """Save the job's outputs, with any that its nodes still keep, and return the files."""
        from gardu.client import transfers

        return transfers.download_outputs(self._http, job_id, Path(folder), on_progress)

    def download_checkpoints(
        self, job_id: str, folder: str | PathLike[str], *, on_progress: OnProgress | None = None
    ) -> list[Path]:
        """Save the job's checkpoints so far, and return the files."""
        return self.volumes.download(f"{job_id}.checkpoints", "", folder, on_progress=on_progress)

    def telemetry(self, job_id: str, *, limit: int | None = None) -> Iterator[models.Sample]:
        """The figures of each of the job's GPUs, newest first."""
        return self._http.items(models.Sample, path("/v1/jobs/{}/telemetry", job_id), limit)

    def metrics(self, job_id: str) -> Iterator[models.Metric]:
        """The numbers of its progress lines and of its TensorBoard event files, by name."""
        return self._http.items(models.Metric, path("/v1/jobs/{}/metrics", job_id))

    def compare(
        self, job_ids: Iterable[str], *, metric: str | None = None, goal: models.Goal | None = None
    ) -> models.Comparison:
        """Up to 100 jobs side by side, the best first."""
        params = {"job_id": list(job_ids), "metric": metric, "goal": goal}
        return self._http.call(models.Comparison, "GET", "/v1/comparison", params=params)

    def compare_sweep(
        self, sweep_id: str, *, metric: str | None = None, goal: models.Goal | None = None
    ) -> models.Comparison:
        """Its trials side by side, the best first."""
        route, params = path("/v1/sweeps/{}/comparison", sweep_id), {"metric": metric, "goal": goal}
        return self._http.call(models.Comparison, "GET", route, params=params)

    def dev_machines(self) -> Iterator[models.DevMachine]:
        """Your own, running or stopped."""
        return self._http.items(models.DevMachine, "/v1/dev-machines")

    def secrets(self) -> Iterator[models.Secret]:
        """Their names. A value is never returned."""
        return self._http.items(models.Secret, "/v1/secrets")

    def set_secret(self, name: str, value: str) -> models.Secret:
        return self._http.put(models.Secret, path("/v1/secrets/{}", name), value=value)

    def delete_secret(self, name: str) -> models.Secret:
        return self._http.delete(models.Secret, path("/v1/secrets/{}", name))

    def submit_sweep(
        self, spec: "JobSpec | Mapping[str, Any]", *, idempotency_key: str | None = None
    ) -> models.Sweep:
        """Submit a spec that has a `sweep`: all of its jobs, or none."""
        return self._http.call(
            models.Sweep, "POST", "/v1/sweeps", idempotency_key, json=body_of(spec)
        )

    def sweep(self, sweep_id: str) -> models.Sweep:
        return self._http.get(models.Sweep, path("/v1/sweeps/{}", sweep_id))

    def sweeps(self, *, limit: int | None = None) -> Iterator[models.Sweep]:
        """Newest first."""
        return self._http.items(models.Sweep, "/v1/sweeps", limit)

    def cancel_sweep(self, sweep_id: str) -> models.Sweep:
        return self._http.post(models.Sweep, path("/v1/sweeps/{}/cancel", sweep_id))

    def reservations(self) -> Iterator[models.Reservation]:
        """Offers too, newest first."""
        return self._http.items(models.Reservation, "/v1/reservations")

    def reservation(self, reservation_id: str) -> models.Reservation:
        return self._http.get(models.Reservation, path("/v1/reservations/{}", reservation_id))

    def book_reservation(self, reservation_id: str) -> models.Reservation:
        """Take an admin's offer, and pay its price. Safe to repeat."""
        return self._http.post(models.Reservation, path("/v1/reservations/{}/book", reservation_id))

    def recipes(self) -> Iterator[models.Recipe]:
        return self._http.items(models.Recipe, "/v1/recipes")

    def gpu_types(self) -> Iterator[models.GpuType]:
        return self._http.items(models.GpuType, "/v1/gpu-types")

    def cpu_price(self) -> models.CpuPrice:
        return self._http.get(models.CpuPrice, "/v1/cpu-price")

    def wallet(self) -> models.Wallet:
        return self._http.get(models.Wallet, "/v1/wallet")

    def wallet_entries(self, *, limit: int | None = None) -> Iterator[models.WalletEntry]:
        """Newest first."""
        return self._http.items(models.WalletEntry, "/v1/wallet/entries", limit)

    def refunds(self, *, limit: int | None = None) -> Iterator[models.Refund]:
        """Newest first."""
        return self._http.items(models.Refund, "/v1/refunds", limit)

    def usage(
        self,
        *,
        start: date | str | None = None,
        end: date | str | None = None,
        group_by: str | None = None,
    ) -> models.Usage:
        """Usage from `start` up to, and not including, `end`."""
        params = {"from": start and str(start), "to": end and str(end), "group_by": group_by}
        return self._http.call(models.Usage, "GET", "/v1/usage", params=params)

    def quota(self) -> models.Quota:
        return self._http.get(models.Quota, "/v1/quota")

    def network(self) -> models.NetworkSettings:
        return self._http.get(models.NetworkSettings, "/v1/network")

    def set_outbound(self, enabled: bool) -> models.NetworkSettings:
        """Whether the organisation's jobs reach anything outside, those that are running too."""
        return self._http.put(models.NetworkSettings, "/v1/network", outbound_enabled=enabled)

    def projects(self) -> Iterator[models.Project]:
        return self._http.items(models.Project, "/v1/projects")

    def create_project(self, name: str) -> models.Project:
        return self._http.post(models.Project, "/v1/projects", name=name)

    def members(self) -> Iterator[models.Member]:
        return self._http.items(models.Member, "/v1/members")

    def add_member(self, name: str, role: str, *, email: str | None = None) -> models.Member:
        return self._http.post(models.Member, "/v1/members", name=name, role=role, email=email)

    def set_role(self, member_id: str, role: str) -> models.Member:
        return self._http.put(models.Member, path("/v1/members/{}/role", member_id), role=role)

    def remove_member(self, member_id: str) -> models.Member:
        return self._http.delete(models.Member, path("/v1/members/{}", member_id))

    def keys(self) -> Iterator[models.ApiKey]:
        return self._http.items(models.ApiKey, "/v1/keys")

    def create_key(
        self,
        name: str,
        *,
        member_id: str | None = None,
        endpoint: str | None = None,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
    ) -> models.NewApiKey:
        """A key with an endpoint or a rate can only call models."""
        rates = {"requests_per_minute": requests_per_minute, "tokens_per_minute": tokens_per_minute}
        return self._http.post(
            models.NewApiKey, "/v1/keys", name=name, member_id=member_id, endpoint=endpoint, **rates
        )

    def revoke_key(self, key_id: str) -> models.ApiKey:
        return self._http.delete(models.ApiKey, path("/v1/keys/{}", key_id))

    def audit_log(self, *, limit: int | None = None) -> Iterator[models.AuditEntry]:
        return self._http.items(models.AuditEntry, "/v1/audit-log", limit)
