from pydantic import Field

from gardu.fields import Input, Slug
from gardu.models import JoinToken, Node, Page
from gardu_server.api.idempotency import Once
from gardu_server.api.routing import Paged, Server, Who, admin_router, page
from gardu_server.fleet import joining, nodes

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


@admin.post("/join-tokens", status_code=201)
def create_join_token(caller: Who, once: Once, body: JoinTokenIn | None = None) -> JoinToken:
    """A single-use, expiring token, which an agent trades for its own credential."""
    wanted = body or JoinTokenIn()
    return once.run(
        JoinToken,
        wanted,
        lambda tx: joining.create_token(tx, caller, wanted.region, wanted.location),
    )


@admin.get("/nodes")
def list_nodes(server: Server, caller: Who, window: Paged) -> Page[Node]:
    with server.read() as tx:
        return page(nodes.list_nodes(tx, caller, window), Node)


@admin.put("/nodes/{name}/topology")
def set_node_topology(name: str, body: TopologyIn, server: Server, caller: Who) -> Node:
    """Say how the node is joined to others. Running jobs stay where they are."""
    with server.write() as tx:
        return nodes.set_location(tx, caller, name, body.location)


@admin.post("/nodes/{name}/drain")
def drain_node(name: str, server: Server, caller: Who) -> Node:
    """Give the node no new work. Its jobs get their grace period, then restart elsewhere."""
    with server.write() as tx:
        return nodes.set_draining(tx, caller, name, True)


@admin.post("/nodes/{name}/resume")
def resume_node(name: str, server: Server, caller: Who) -> Node:
    with server.write() as tx:
        return nodes.set_draining(tx, caller, name, False)
