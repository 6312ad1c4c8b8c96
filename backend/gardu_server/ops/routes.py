from gardu.models import BooksReport
from gardu_server.http.routing import CurrentPlatform
from gardu_server.identity.auth import CurrentCaller, admin_router
from gardu_server.ops import reconciliation

admin = admin_router()


@admin.get("/books")
def check_books(platform: CurrentPlatform, caller: CurrentCaller) -> BooksReport:
    """Recompute every balance and charge. Sound books have no `differences`."""
    with platform.read() as tx:
        return reconciliation.check(tx, caller)
