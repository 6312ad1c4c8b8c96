"""What jobs may reach outside their private networks."""

from typing import Annotated

from fastapi import Query
from pydantic import BeforeValidator, Field

from gardu.messages import Message
from gardu.models import JobTraffic, NetworkSettings, Page
from gardu.spec.fields import Count, Gigabytes, Input
from gardu_server.fleet import outbound
from gardu_server.http.routing import CurrentPlatform
from gardu_server.identity.auth import CurrentCaller, admin_router, customer_router
from gardu_server.identity.permissions import Permission, org_for_admin
from gardu_server.jobs import network

router = customer_router("network")
admin = admin_router()

_MEMBERSHIP_BIT, _DEFAULT_PARTITION = 0x8000, 0x7FFF


def _pkey(given: object) -> int:
    """As `partitions.conf` has it, in hexadecimal with `0x`, or as a number."""
    try:
        number = int(str(given), 0)
    except ValueError:
        number = 0
    if not (0 < number < 2**16 and 0 < number & ~_MEMBERSHIP_BIT < _DEFAULT_PARTITION):
        raise ValueError(Message("jobs.not_a_pkey"))
    return number & ~_MEMBERSHIP_BIT


_Rate = Annotated[Count, Field(ge=1, le=10**6)]


class OutboundIn(Input):
    outbound_enabled: bool


class RateIn(Input):
    """Null or absent is no limit."""

    max_mbit_per_s: _Rate | None = None


class NetworkLimitsIn(RateIn):
    """Null or absent is no limit, and no partition."""

    max_gb_per_job: Gigabytes | None = None
    mail_allowed: bool = False
    rdma_pkey: Annotated[int, BeforeValidator(_pkey, json_schema_input_type=int | str)] | None = (
        None
    )


@router.get("/network")
def get_network(platform: CurrentPlatform, caller: CurrentCaller) -> NetworkSettings:
    with platform.read() as tx:
        return outbound.settings_of(tx, caller.require(Permission.SEE_ACCOUNT))


@router.put("/network")
def set_network(
    body: OutboundIn, platform: CurrentPlatform, caller: CurrentCaller
) -> NetworkSettings:
    """Turn outbound traffic off or on, for running jobs too."""
    with platform.write() as tx:
        return network.set_outbound(tx, caller, is_enabled=body.outbound_enabled)


@admin.get("/orgs/{org_id}/network")
def get_org_network(
    org_id: str, platform: CurrentPlatform, caller: CurrentCaller
) -> NetworkSettings:
    with platform.read() as tx:
        return outbound.settings_of(tx, org_for_admin(tx, caller, org_id))


@admin.put("/orgs/{org_id}/network")
def set_org_network(
    org_id: str, body: NetworkLimitsIn, platform: CurrentPlatform, caller: CurrentCaller
) -> NetworkSettings:
    with platform.write() as tx:
        return network.set_limits(tx, caller, org_id, **dict(body))


@admin.get("/traffic")
def list_traffic(
    platform: CurrentPlatform,
    caller: CurrentCaller,
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
) -> Page[JobTraffic]:
    """The running jobs that have sent the most, in one page."""
    with platform.read() as tx:
        return Page(items=network.heaviest_senders(tx, caller, limit), next_cursor=None)


@admin.put("/jobs/{job_id}/traffic")
def cap_traffic(
    job_id: str, body: RateIn, platform: CurrentPlatform, caller: CurrentCaller
) -> JobTraffic:
    """Give one job another rate than its organisation's, at once."""
    with platform.write() as tx:
        return network.cap_job(tx, caller, job_id, body.max_mbit_per_s)
