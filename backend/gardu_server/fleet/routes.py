from fastapi import Request
from pydantic import Field

from gardu.messages import Message
from gardu.models import JoinToken, Node, Page, Pool, Sample
from gardu.spec.fields import Input, Name, Slug
from gardu.spec.pool import PoolSpec
from gardu_server.core.errors import Invalid
from gardu_server.fleet import joining, node_admin, nodes, pools
from gardu_server.fleet.telemetry import service as telemetry
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, admin_router

admin = admin_router()


class TopologyIn(Input):
    fabric: Slug | None = Field(None, description="Nodes that name none share their region's.")
    leaf: Slug | None = Field(None, description="The InfiniBand leaf switch.")
    nvlink_domain: Slug | None = Field(None, description="A supernode, such as one NVL72 rack.")

    @property
    def location(self) -> nodes.Location:
        return nodes.Location(self.fabric, self.leaf, self.nvlink_domain)


class JoinTokenIn(TopologyIn):
    region: Slug | None = None
    pool: Slug | None = Field(None, description="One with the provider `manual`.")


@admin.post("/join-tokens", status_code=201)
def create_join_token(
    caller: CurrentCaller, idempotency: IdempotencyKey, body: JoinTokenIn | None = None
) -> JoinToken:
    """A single-use, expiring token, which an agent trades for its own credential."""
    wanted = body or JoinTokenIn()
    return idempotency.run(
        JoinToken,
        wanted,
        lambda tx: joining.create_token(tx, caller, wanted.region, wanted.location, wanted.pool),
    )


@admin.get("/nodes")
def list_nodes(platform: CurrentPlatform, caller: CurrentCaller, paging: Paging) -> Page[Node]:
    with platform.read() as tx:
        return page(node_admin.list_nodes(tx, caller, paging), Node)


@admin.get("/nodes/{name}")
def get_node(name: Slug, platform: CurrentPlatform, caller: CurrentCaller) -> Node:
    with platform.read() as tx:
        return node_admin.get(tx, caller, name)


@admin.get("/nodes/{name}/telemetry")
def list_node_telemetry(
    name: Slug, platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Sample]:
    """The figures of each of the node's GPUs, newest first."""
    with platform.read() as tx:
        node = node_admin.get(tx, caller, name)
        return page(telemetry.list_samples(tx, paging, node=node.name), Sample)


@admin.put("/nodes/{name}/topology")
def set_node_topology(
    name: Slug, body: TopologyIn, platform: CurrentPlatform, caller: CurrentCaller
) -> Node:
    """Say how the node is joined to others. Running jobs stay where they are."""
    with platform.write() as tx:
        return node_admin.set_location(tx, caller, name, body.location)


@admin.post("/nodes/{name}/cordon")
def cordon_node(name: Slug, platform: CurrentPlatform, caller: CurrentCaller) -> Node:
    """Give the node no new work. Its jobs go on."""
    with platform.write() as tx:
        return node_admin.cordon(tx, caller, name)


@admin.post("/nodes/{name}/drain")
def drain_node(name: Slug, platform: CurrentPlatform, caller: CurrentCaller) -> Node:
    """Give the node no new work. Its jobs get their grace period, then restart elsewhere."""
    with platform.write() as tx:
        return node_admin.drain(tx, caller, name)


@admin.post("/nodes/{name}/resume")
def resume_node(name: Slug, platform: CurrentPlatform, caller: CurrentCaller) -> Node:
    """Let the node take work again; after a hardware fault, once it passes a self-test."""
    with platform.write() as tx:
        return node_admin.resume(tx, caller, name)


@admin.post("/nodes/{name}/revoke")
def revoke_node(name: Slug, platform: CurrentPlatform, caller: CurrentCaller) -> Node:
    """Stop the node's credential from working, at once. Its jobs restart elsewhere."""
    with platform.write() as tx:
        return node_admin.remove(tx, caller, name, even_if_busy=True)


@admin.delete("/nodes/{name}")
def remove_node(name: Slug, platform: CurrentPlatform, caller: CurrentCaller) -> Node:
    """Take an idle node out of the fleet."""
    with platform.write() as tx:
        return node_admin.remove(tx, caller, name)


@admin.put("/pools/{name}")
def apply_pool(
    name: Slug, spec: PoolSpec, request: Request, platform: CurrentPlatform, caller: CurrentCaller
) -> Pool:
    """Make the pool, or change it. Without `server_url`, its nodes dial this request's address."""
    if name != spec.name:
        raise Invalid("name", Message("fleet.name_differs_from_path", name=name))
    url = spec.server_url or str(request.base_url).rstrip("/")
    with platform.write() as tx:
        return pools.apply(tx, caller, spec.model_copy(update={"server_url": url}))


@admin.get("/pools")
def list_pools(platform: CurrentPlatform, caller: CurrentCaller, paging: Paging) -> Page[Pool]:
    with platform.read() as tx:
        return page(pools.list_pools(tx, caller, paging), Pool)


@admin.get("/pools/{name}")
def get_pool(name: Slug, platform: CurrentPlatform, caller: CurrentCaller) -> Pool:
    with platform.read() as tx:
        return pools.get(tx, caller, name)


@admin.post("/pools/{name}/hosts/{host}/resume")
def resume_host(name: Slug, host: Name, platform: CurrentPlatform, caller: CurrentCaller) -> Pool:
    """Let Kubernetes or Slurm use a machine again that had a hardware fault."""
    with platform.write() as tx:
        return pools.resume_host(tx, caller, name, host)


@admin.delete("/pools/{name}")
def delete_pool(name: Slug, platform: CurrentPlatform, caller: CurrentCaller) -> Pool:
    """It takes no new work, and goes when its jobs have ended and its machines are gone."""
    with platform.write() as tx:
        return pools.delete(tx, caller, name)
