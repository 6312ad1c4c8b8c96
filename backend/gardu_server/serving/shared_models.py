"""Endpoints that the operator sells by the token."""

from sqlalchemy import select

from gardu.messages import Message
from gardu.spec.fields import Input, Name
from gardu_server.core import bus
from gardu_server.core.errors import NotFound
from gardu_server.core.paging import PageRequest, Rows, paginate
from gardu_server.core.platform import Tx
from gardu_server.identity import audit
from gardu_server.identity.permissions import Caller, get_locked
from gardu_server.serving.models import Endpoint, SharedModel
from gardu_server.serving.tokens import Price


class SharedModelIn(Input):
    endpoint_id: Name
    input_price_idr_per_million: Price
    output_price_idr_per_million: Price


def publish(tx: Tx, caller: Caller, name: str, body: SharedModelIn) -> SharedModel:
    caller.require_admin()
    endpoint = get_locked(tx, Endpoint, Message("serving.noun_endpoint"), body.endpoint_id)
    if endpoint.name is None:
        raise NotFound(Message("serving.noun_endpoint"))
    tx.insert_if_absent(SharedModel, name=name, **dict(body))
    model = tx.merge(SharedModel(name=name, **dict(body)))
    audit.record(tx, caller.actor, "model.published", endpoint.org_id, name, **dict(body))
    tx.wake(bus.GATEWAYS)
    return model


def withdraw(tx: Tx, caller: Caller, name: str) -> SharedModel:
    caller.require_admin()
    if (model := tx.get(SharedModel, name, with_for_update=True)) is None:
        raise NotFound(Message("serving.noun_shared_model"))
    tx.delete(model)
    org_id = tx.get_one(Endpoint, model.endpoint_id).org_id
    audit.record(tx, caller.actor, "model.withdrawn", org_id, name)
    tx.wake(bus.GATEWAYS)
    return model


def list_models(tx: Tx, paging: PageRequest) -> Rows[SharedModel]:
    return paginate(tx, select(SharedModel), SharedModel.name, paging)
