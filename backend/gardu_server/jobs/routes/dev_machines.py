from gardu.models import DevMachine, Page
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, customer_router
from gardu_server.jobs import dev_machines

router = customer_router("jobs")


@router.get("/dev-machines")
def list_dev_machines(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[DevMachine]:
    """Your own, running or stopped. Submit one's `spec` as a job to start it again."""
    with platform.read() as tx:
        return page(dev_machines.list_own(tx, caller, paging), DevMachine)
