"""Whether this worker may start and end a pool's machines. A copy of the database may not."""

from pathlib import Path

from gardu.files.private import write_private
from gardu.messages import Message
from gardu_server.core.platform import Platform
from gardu_server.core.recovery import timelines
from gardu_server.fleet import pools

NOT_IN_CHARGE = Message("fleet.not_in_charge")
_OWNER_FILE = ".database"


def may_manage(platform: Platform, pool: str) -> bool:
    return owns_local_agents(platform) if pool == pools.LOCAL else timelines.is_in_charge(platform)


def owns_local_agents(platform: Platform) -> bool:
    """A copy runs agents of its own, unless their folder is the original's."""
    with platform.read() as tx:
        folder, fingerprint = Path(pools.local_folder(tx)), timelines.fingerprint(tx)
    file = folder / _OWNER_FILE
    owner = file.read_text() if file.exists() else None
    if owner == fingerprint:
        return True
    settings = platform.settings
    is_beside_database = not settings.database_url and folder.parent == settings.data_dir.resolve()
    if owner is None or is_beside_database or timelines.is_in_charge(platform):
        write_private(file, fingerprint)
        return True
    return False
