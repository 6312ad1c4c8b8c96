"""The typed client for platform admins, reached as `Client.admin`."""

from collections.abc import Iterator, Mapping
from datetime import datetime
from typing import Any

from gardu import models
from gardu.client.finance import FinanceClient
from gardu.client.transport import Transport, path


class AdminClient:
    def __init__(self, http: Transport) -> None:
        self._http = http
        self.finance = FinanceClient(http)

    def create_org(self, name: str, *, owner_email: str | None = None) -> models.NewOrg:
        return self._http.post(models.NewOrg, "/v1/admin/orgs", name=name, owner_email=owner_email)

    def orgs(self) -> Iterator[models.Org]:
        return self._http.items(models.Org, "/v1/admin/orgs")

    def create_owner_key(self, org_id: str, name: str) -> models.NewApiKey:
        """A new key for the organisation's first owner, for when theirs are lost."""
        return self._http.post(models.NewApiKey, path("/v1/admin/orgs/{}/keys", org_id), name=name)

    def credit(
        self,
        org_id: str,
        amount_idr: int,
        *,
        note: str = "",
        expires_at: datetime | str | None = None,
        idempotency_key: str | None = None,
    ) -> models.WalletEntry:
        """Promotional credit. Money that was paid comes in through `finance.confirm_top_up`."""
        return self._http.post(
            models.WalletEntry,
            path("/v1/admin/orgs/{}/credits", org_id),
            idempotency_key,
            amount_idr=amount_idr,
            note=note,
            expires_at=expires_at and str(expires_at),
        )

    def reverse_credit(self, org_id: str, entry_id: str, *, note: str = "") -> models.WalletEntry:
        route = path("/v1/admin/orgs/{}/credits/{}/reverse", org_id, entry_id)
        return self._http.post(models.WalletEntry, route, note=note)

    def publish_model(
        self,
        name: str,
        endpoint_id: str,
        input_price_idr_per_million: int,
        output_price_idr_per_million: int,
    ) -> models.SharedModel:
        """Sell an endpoint's tokens to every customer. Its organisation pays for the GPUs."""
        return self._http.put(
            models.SharedModel,
            path("/v1/admin/shared-models/{}", name),
            endpoint_id=endpoint_id,
            input_price_idr_per_million=input_price_idr_per_million,
            output_price_idr_per_million=output_price_idr_per_million,
        )

    def withdraw_model(self, name: str) -> models.SharedModel:
        return self._http.delete(models.SharedModel, path("/v1/admin/shared-models/{}", name))

    def wallet(self, org_id: str) -> models.Wallet:
        return self._http.get(models.Wallet, path("/v1/admin/orgs/{}/wallet", org_id))

    def network(self, org_id: str) -> models.NetworkSettings:
        return self._http.get(models.NetworkSettings, path("/v1/admin/orgs/{}/network", org_id))

    def set_network(
        self,
        org_id: str,
        *,
        max_mbit_per_s: int | None = None,
        max_gb_per_job: float | None = None,
        mail_allowed: bool = False,
        rdma_pkey: int | str | None = None,
    ) -> models.NetworkSettings:
        """Replace all of these. One that is left out goes back to its default."""
        return self._http.put(
            models.NetworkSettings,
            path("/v1/admin/orgs/{}/network", org_id),
            max_mbit_per_s=max_mbit_per_s,
            max_gb_per_job=max_gb_per_job,
            mail_allowed=mail_allowed,
            rdma_pkey=rdma_pkey,
        )

    def traffic(self, *, limit: int = 50) -> list[models.JobTraffic]:
        """The running jobs that have sent the most."""
        route = path("/v1/admin/traffic?limit={}", str(limit))
        return self._http.get(models.Page[models.JobTraffic], route).items

    def cap_traffic(self, job_id: str, mbit_per_s: int | str | None) -> models.JobTraffic:
        route = path("/v1/admin/jobs/{}/traffic", job_id)
        return self._http.put(models.JobTraffic, route, max_mbit_per_s=mbit_per_s)

    def quota(self, org_id: str) -> models.Quota:
        return self._http.get(models.Quota, path("/v1/admin/orgs/{}/quota", org_id))

    def set_quota(
        self,
        org_id: str,
        *,
        max_gpus: int | None = None,
        max_queued_jobs: int | None = None,
        max_gpu_hours_per_month: float | None = None,
        max_storage_gb: float | None = None,
        max_cpus: int | None = None,
    ) -> models.Quota:
        """Replace all the limits. One that is left out is lifted, or for `max_cpus` reset."""
        return self._http.put(
            models.Quota,
            path("/v1/admin/orgs/{}/quota", org_id),
            max_gpus=max_gpus,
            max_queued_jobs=max_queued_jobs,
            max_gpu_hours_per_month=max_gpu_hours_per_month,
            max_storage_gb=max_storage_gb,
            max_cpus=max_cpus,
        )

    def storage(self, org_id: str) -> models.Storage:
        return self._http.get(models.Storage, path("/v1/admin/orgs/{}/storage", org_id))

    def allowances(self, org_id: str) -> models.FreeStorage:
        route = path("/v1/admin/orgs/{}/storage/allowances", org_id)
        return self._http.get(models.FreeStorage, route)

    def set_allowances(
        self,
        org_id: str,
        *,
        code_gb: float | None = None,
        outputs_gb: float | None = None,
        checkpoints_gb: float | None = None,
    ) -> models.FreeStorage:
        """Replace all three. One that is left out goes back to the platform's default."""
        return self._http.put(
            models.FreeStorage,
            path("/v1/admin/orgs/{}/storage/allowances", org_id),
            code_gb=code_gb,
            outputs_gb=outputs_gb,
            checkpoints_gb=checkpoints_gb,
        )

    def set_price(
        self,
        gpu_type: str,
        price_idr_per_gpu_hour: int,
        *,
        spot_price_idr_per_gpu_hour: int | None = None,
    ) -> models.GpuType:
        """Without a spot price, the server's spot discount applies."""
        return self._http.put(
            models.GpuType,
            path("/v1/admin/gpu-types/{}/price", gpu_type),
            price_idr_per_gpu_hour=price_idr_per_gpu_hour,
            spot_price_idr_per_gpu_hour=spot_price_idr_per_gpu_hour,
        )

    def set_cpu_price(
        self, price_idr_per_cpu_hour: int, price_idr_per_gib_hour: int
    ) -> models.CpuPrice:
        """For jobs with no GPU: of one processor, and of one GiB of memory."""
        return self._http.put(
            models.CpuPrice,
            "/v1/admin/cpu-price",
            price_idr_per_cpu_hour=price_idr_per_cpu_hour,
            price_idr_per_gib_hour=price_idr_per_gib_hour,
        )

    def withdraw_cpu_price(self) -> models.CpuPrice:
        """Take no more jobs with no GPU. Those already submitted go on."""
        return self._http.delete(models.CpuPrice, "/v1/admin/cpu-price")

    def offer_reservation(
        self,
        org_id: str,
        *,
        price_idr: int,
        duration: int | str,
        starts_at: datetime | str | None = None,
        gpu_type: str | None = None,
        nodes: int = 1,
        gpus_per_node: int | None = None,
        region: str | None = None,
        note: str = "",
    ) -> models.Reservation:
        """Offer GPUs for a window; without `gpus_per_node`, whole machines."""
        return self._http.post(
            models.Reservation,
            path("/v1/admin/orgs/{}/reservations", org_id),
            price_idr=price_idr,
            duration=duration,
            starts_at=starts_at and str(starts_at),
            gpu_type=gpu_type,
            nodes=nodes,
            gpus_per_node=gpus_per_node,
            region=region,
            note=note,
        )

    def reservations(self) -> Iterator[models.Reservation]:
        return self._http.items(models.Reservation, "/v1/admin/reservations")

    def cancel_reservation(
        self, reservation_id: str, *, refund_idr: int | None = None
    ) -> models.Reservation:
        """End it now. By default, the share of the window that is left is refunded."""
        route = path("/v1/admin/reservations/{}/cancel", reservation_id)
        return self._http.post(models.Reservation, route, refund_idr=refund_idr)

    def create_join_token(
        self,
        *,
        pool: str | None = None,
        region: str | None = None,
        fabric: str | None = None,
        leaf: str | None = None,
        nvlink_domain: str | None = None,
    ) -> models.JoinToken:
        place = {"region": region, "fabric": fabric, "leaf": leaf, "nvlink_domain": nvlink_domain}
        return self._http.post(models.JoinToken, "/v1/admin/join-tokens", pool=pool, **place)

    def apply_pool(self, spec: Mapping[str, Any]) -> models.Pool:
        """Make the pool, or change it. Its nodes dial this client's URL, unless it names one."""
        route = path("/v1/admin/pools/{}", str(spec.get("name", "")))
        server_url = spec.get("server_url") or self._http.url
        return self._http.call(models.Pool, "PUT", route, json={**spec, "server_url": server_url})

    def pools(self) -> Iterator[models.Pool]:
        return self._http.items(models.Pool, "/v1/admin/pools")

    def pool(self, name: str) -> models.Pool:
        return self._http.get(models.Pool, path("/v1/admin/pools/{}", name))

    def resume_host(self, pool_name: str, host: str) -> models.Pool:
        """Let Kubernetes or Slurm use a machine again that had a hardware fault."""
        route = path("/v1/admin/pools/{}/hosts/{}/resume", pool_name, host)
        return self._http.post(models.Pool, route)

    def delete_pool(self, name: str) -> models.Pool:
        """It takes no new work, and goes when its jobs have ended and its machines are gone."""
        return self._http.delete(models.Pool, path("/v1/admin/pools/{}", name))

    def nodes(self) -> Iterator[models.Node]:
        return self._http.items(models.Node, "/v1/admin/nodes")

    def node(self, node_name: str) -> models.Node:
        return self._http.get(models.Node, path("/v1/admin/nodes/{}", node_name))

    def telemetry(self, node_name: str, *, limit: int | None = None) -> Iterator[models.Sample]:
        """The figures of each of the node's GPUs, newest first."""
        route = path("/v1/admin/nodes/{}/telemetry", node_name)
        return self._http.items(models.Sample, route, limit)

    def set_topology(
        self,
        node_name: str,
        *,
        fabric: str | None = None,
        leaf: str | None = None,
        nvlink_domain: str | None = None,
    ) -> models.Node:
        """Say how a node is joined to others. A level that is left out is cleared."""
        route = path("/v1/admin/nodes/{}/topology", node_name)
        return self._http.put(
            models.Node, route, fabric=fabric, leaf=leaf, nvlink_domain=nvlink_domain
        )

    def cordon(self, node_name: str) -> models.Node:
        """Give the node no new work. Its jobs go on."""
        return self._http.post(models.Node, path("/v1/admin/nodes/{}/cordon", node_name))

    def drain(self, node_name: str) -> models.Node:
        """Give the node no new work, and move its jobs away gracefully."""
        return self._http.post(models.Node, path("/v1/admin/nodes/{}/drain", node_name))

    def resume(self, node_name: str) -> models.Node:
        """Let the node take work again; after a hardware fault, once it passes a self-test."""
        return self._http.post(models.Node, path("/v1/admin/nodes/{}/resume", node_name))

    def remove_node(self, node_name: str) -> models.Node:
        """Take an idle node out of the fleet."""
        return self._http.delete(models.Node, path("/v1/admin/nodes/{}", node_name))

    def revoke_node(self, node_name: str) -> models.Node:
        """Stop the node's credential from working, at once. Its jobs restart elsewhere."""
        return self._http.post(models.Node, path("/v1/admin/nodes/{}/revoke", node_name))

    def preempt(self, job_id: str) -> models.Job:
        """Stop a job gracefully and put it back in the queue."""
        return self._http.post(models.Job, path("/v1/admin/jobs/{}/preempt", job_id))

    def refunds(self, *, state: str | None = None) -> Iterator[models.Refund]:
        return self._http.items(models.Refund, "/v1/admin/refunds", state=state)

    def decide_refund(self, refund_id: str, *, approve: bool, note: str = "") -> models.Refund:
        """Pay or decline the part of a refund that was past the daily cap."""
        route = path("/v1/admin/refunds/{}/decision", refund_id)
        return self._http.post(models.Refund, route, approve=approve, note=note)

    def keys(self) -> Iterator[models.ApiKey]:
        return self._http.items(models.ApiKey, "/v1/admin/keys")

    def create_key(self, name: str) -> models.NewApiKey:
        """A key for another platform admin."""
        return self._http.post(models.NewApiKey, "/v1/admin/keys", name=name)

    def revoke_key(self, key_id: str) -> models.ApiKey:
        """Revoke any key, an admin's or a customer's."""
        return self._http.delete(models.ApiKey, path("/v1/admin/keys/{}", key_id))

    def audit_log(
        self, *, org_id: str | None = None, limit: int | None = None
    ) -> Iterator[models.AuditEntry]:
        return self._http.items(models.AuditEntry, "/v1/admin/audit-log", limit, org_id=org_id)

    def check_books(self) -> models.BooksReport:
        return self._http.call(models.BooksReport, "GET", "/v1/admin/books", timeout=600)
