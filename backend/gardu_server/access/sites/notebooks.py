"""A notebook's JupyterLab, for those who may get into its job."""

from contextlib import closing
from functools import partial

from gardu.messages import Message
from gardu.protocol.access import SERVICE
from gardu.protocol.streams import Link, Refused
from gardu_server.access import service, visit
from gardu_server.access.links import Links
from gardu_server.access.sites import passes
from gardu_server.access.sites.proxy import Exchange
from gardu_server.core.errors import Conflict, TooMany, Unauthenticated, Unavailable
from gardu_server.core.platform import Platform, Tx
from gardu_server.identity import keys
from gardu_server.identity.permissions import Caller
from gardu_server.jobs import service as jobs

# Into one notebook. A page loads many files at once, and an agent takes 256 with the shells.
_MOST_STREAMS = 224


class Starting(Unavailable):
    CODE = "starting"


def admit(tx: Tx, caller: Caller, job_id: str) -> service.Admission:
    admitted = service.admit_caller(tx, caller, job_id, 0)
    if not jobs.find(tx, caller, job_id).workload.has_site:
        raise Conflict(Message("access.not_a_notebook"))
    return admitted


def ticket_url(tx: Tx, caller: Caller, session_secret: str, job_id: str, path: str) -> str:
    service.record_entry(tx, admit(tx, caller, job_id), "browser")
    return passes.ticket_url(tx, session_secret, job_id, path)


async def serve(
    platform: Platform, links: Links, key_hash: str, job_id: str, exchange: Exchange
) -> None:
    ask = partial(platform.read_async, _admit_pass, key_hash, job_id)
    admitted, agent = await visit.await_agent(platform, links, ask)
    with visit.counted_stream(admitted, _MOST_STREAMS, TooMany):
        passing = _pass_on(agent, admitted.org_id, exchange)
        await exchange.attend(passing, visit.keep_checking(platform, ask))


def _admit_pass(tx: Tx, key_hash: str, job_id: str) -> service.Admission:
    holder = keys.holders(tx, [key_hash]).get(key_hash)
    if holder is None:
        raise Unauthenticated(Message("access.sign_in_ended"))
    return admit(tx, holder.caller, job_id)


async def _pass_on(agent: Link, org_id: str, exchange: Exchange) -> None:
    with closing(agent.open(SERVICE)) as stream:
        try:
            token = await stream.accepted()
        except Refused:
            raise Starting(Message("access.notebook_starting")) from None
        # JupyterLab answers only to a local name.
        exchange.crossing.more_inward = {"host": "localhost", "authorization": f"token {token}"}
        await exchange.over(stream, org_id)
