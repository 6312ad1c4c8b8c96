"""What a customer does with endpoints."""

from sqlalchemy import Select, select

from gardu import models as answers
from gardu.messages import Message
from gardu.spec.endpoint import EndpointSpec
from gardu.spec.job import JobSpec
from gardu_server.billing import quotas
from gardu_server.core import bus
from gardu_server.core.errors import Conflict, Invalid, NotFound, QuotaExceeded, Refusal
from gardu_server.core.ids import new_id
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.fleet.topology import quota_millicpus
from gardu_server.identity import accounts, audit
from gardu_server.identity.permissions import Caller, Permission, lock_org, scoped
from gardu_server.jobs import replicas
from gardu_server.jobs.submission import admission
from gardu_server.notifications import events
from gardu_server.notifications.events import Event
from gardu_server.serving import replica_templates, views
from gardu_server.serving.models import Endpoint, Replica, ResolvedSpec, SharedModel
from gardu_server.storage.volumes import service as volumes

MOST_ENDPOINTS = 100  # Of one organisation.


class _NoSuchEndpoint(Refusal):
    STATUS, CODE = 404, "not_found"


def create(tx: Tx, caller: Caller, spec: EndpointSpec) -> answers.Endpoint:
    org_id = caller.require(Permission.RUN_JOBS)
    lock_org(tx, org_id)  # First, so that the outputs that it is to serve cannot be deleted.
    spec, template, price_idr = replica_templates.build(tx, org_id, spec)
    names = tx.scalars(_undeleted(org_id).with_only_columns(Endpoint.name)).all()
    if spec.name in names:
        raise Conflict(Message("serving.endpoint_exists", name=spec.name))
    if len(names) >= MOST_ENDPOINTS:
        raise QuotaExceeded(Message("serving.too_many_endpoints", most=MOST_ENDPOINTS))
    _require_quota(tx, org_id, spec)
    admission.admit(tx, caller, template.job)
    endpoint = Endpoint(
        id=new_id("end"),
        org_id=org_id,
        member_id=caller.member_id,
        name=spec.name,
        created_at=tx.now,
        template=template.model_dump(mode="json"),
        is_proven=False,
        price_idr_per_gpu_hour=price_idr,
        wanted_replicas=0,
    )
    _require_volumes(tx, endpoint, template.job)
    tx.add(endpoint)
    return _activate(tx, caller, endpoint, spec, Event.ENDPOINT_CREATED)


def update(tx: Tx, caller: Caller, name: str, spec: EndpointSpec) -> answers.Endpoint:
    endpoint = _lock_for_change(tx, caller, name)
    if spec.name != endpoint.name:
        raise Invalid("name", Message("serving.name_is_fixed", name=endpoint.name))
    spec, template, price_idr = replica_templates.build(tx, endpoint.org_id, spec)
    _require_quota(tx, endpoint.org_id, spec)
    _require_volumes(tx, endpoint, template.job)
    new_template = template.model_dump(mode="json")
    if not replica_templates.are_same(endpoint.template, new_template):
        has_served = endpoint.is_proven or views.describe(tx, [endpoint])[0].state == "ready"
        if has_served and not endpoint.is_stopped:
            endpoint.fallback = {
                "spec": endpoint.stored_spec,
                "blueprint": endpoint.template,
                "price_idr_per_gpu_hour": endpoint.price_idr_per_gpu_hour,
            }
        endpoint.template, endpoint.is_proven = new_template, False
    price_key = ResolvedSpec.model_validate(spec.model_dump(mode="json")).price_key
    if endpoint.is_stopped or endpoint.spec.price_key != price_key:
        endpoint.price_idr_per_gpu_hour, endpoint.next_price_idr_per_gpu_hour = price_idr, None
    return _activate(tx, caller, endpoint, spec, Event.ENDPOINT_UPDATED)


def delete(tx: Tx, caller: Caller, name: str) -> answers.Endpoint:
    endpoint = _lock_for_change(tx, caller, name)
    if shared := tx.scalar(select(SharedModel.name).filter_by(endpoint_id=endpoint.id)):
        raise Conflict(Message("serving.is_shared_model", name=shared))
    stop(tx, endpoint)
    endpoint.name = endpoint.failure = None
    audit.record(tx, caller.actor, "endpoint.deleted", endpoint.org_id, endpoint.id, name=name)
    announce(tx, endpoint, Event.ENDPOINT_DELETED)
    return views.describe(tx, [endpoint])[0]


def stop(tx: Tx, endpoint: Endpoint) -> None:
    endpoint.is_stopped, endpoint.wanted_replicas, endpoint.blocked_by = True, 0, None
    query = select(Replica).filter_by(endpoint_id=endpoint.id, is_open=True)
    for replica in tx.scalars(query).all():
        replicas.cancel(tx, replica.job_id)
        replica.retired_at = replica.retired_at or tx.now
    tx.wake(bus.GATEWAYS)


def find(tx: Tx, caller: Caller, name: str) -> Endpoint:
    org_id = caller.require(Permission.SEE_JOBS)
    found = tx.scalar(_undeleted(org_id).filter_by(name=name.strip().lower()))
    if found is None:
        raise _NoSuchEndpoint(Message("serving.no_endpoint", name=name[:70]))
    return found


def service_name(tx: Tx, caller: Caller, endpoint_id: str) -> str:
    """Of an endpoint that the caller may open in a browser."""
    found = tx.scalar(_undeleted(caller.require(Permission.RUN_JOBS)).filter_by(id=endpoint_id))
    if found is None:
        raise NotFound(Message("serving.noun_endpoint"))
    if not found.spec.command:
        raise Conflict(Message("serving.not_a_service", name=found.name), code="not_a_service")
    return found.spec.name


def get(tx: Tx, caller: Caller, name: str) -> answers.Endpoint:
    return views.describe(tx, [find(tx, caller, name)])[0]


def list_endpoints(tx: Tx, caller: Caller, paging: PageRequest) -> Rows[answers.Endpoint]:
    rows = paginate(tx, _undeleted(caller.require(Permission.SEE_JOBS)), Endpoint.id, paging)
    return Rows(views.describe(tx, rows.items), rows.next_cursor)


def require_callable(tx: Tx, org_id: str, name: str) -> None:
    if not (tx.scalar(_undeleted(org_id).filter_by(name=name)) or tx.get(SharedModel, name)):
        raise Invalid("endpoint", Message("serving.no_model", name=name))


def announce(tx: Tx, endpoint: Endpoint, event: Event, **data: object) -> None:
    facts = {"id": endpoint.id, "name": endpoint.spec.name}
    events.emit(tx, endpoint.org_id, event, facts | data, member_id=endpoint.member_id)


def _undeleted(org_id: str) -> Select[Endpoint]:
    return scoped(Endpoint, org_id).where(Endpoint.name.is_not(None))


def _lock_for_change(tx: Tx, caller: Caller, name: str) -> Endpoint:
    lock_org(tx, caller.require(Permission.RUN_JOBS))
    endpoint = find(tx, caller, name)
    if endpoint.member_id != caller.member_id:
        caller.require(Permission.MANAGE)
    return endpoint


def _require_volumes(tx: Tx, endpoint: Endpoint, replica: JobSpec) -> None:
    """Whoever changes it, its replicas have only the private volumes of the member who made it."""
    for entry in replica.volume_entries:
        volumes.find(tx, endpoint.submitter, entry.name)


def _require_quota(tx: Tx, org_id: str, spec: EndpointSpec) -> None:
    nodes = max(spec.min_replicas, 1) * spec.nodes
    gpus = nodes * spec.gpus_per_node
    project = accounts.project_name(tx, org_id, spec.project)
    quotas.require_share(tx, org_id, spec.gpu_type or "", project, gpus)
    limits = quotas.limits_of(tx, org_id)
    limits.require_cpus(tx, quota_millicpus(gpus, nodes, spec.millicpus, spec.memory_mib))
    most = limits.max_gpus
    if most is not None and gpus > most:
        raise QuotaExceeded(Message("serving.over_gpu_quota", gpus=gpus, most=most))


def _activate(
    tx: Tx, caller: Caller, endpoint: Endpoint, spec: EndpointSpec, event: Event
) -> answers.Endpoint:
    endpoint.stored_spec = spec.model_dump(mode="json")
    wanted = max(endpoint.wanted_replicas, spec.min_replicas)
    endpoint.wanted_replicas = min(wanted, endpoint.spec.max_replicas)
    endpoint.is_stopped, endpoint.crashes = False, 0
    endpoint.crashed_at = endpoint.failure = endpoint.blocked_by = None
    audit.record(tx, caller.actor, event, endpoint.org_id, endpoint.id, name=spec.name)
    announce(tx, endpoint, event)
    tx.wake(bus.ENDPOINTS, bus.GATEWAYS)
    return views.describe(tx, [endpoint])[0]
