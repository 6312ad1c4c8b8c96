"""The two routes of volumes that must know about the fleet or about jobs."""

from pydantic import Field

from gardu.models import Volume
from gardu.spec.fields import Input, Slug, VolumeName
from gardu_server.core.platform import Tx
from gardu_server.fleet import inventory, mounts
from gardu_server.http.routing import CurrentPlatform
from gardu_server.identity.auth import CurrentCaller, IdempotencyKey, customer_router
from gardu_server.identity.permissions import Permission
from gardu_server.jobs import volumes
from gardu_server.storage.volumes import service as storage

router = customer_router("volumes")


class VolumeIn(Input):
    name: VolumeName
    region: Slug | None = None
    private: bool = Field(False, description="Only you and the organisation's owners may use it.")


@router.post("/volumes", status_code=201)
def create_volume(body: VolumeIn, caller: CurrentCaller, idempotency: IdempotencyKey) -> Volume:
    """`region` may be left out where the fleet has one."""

    def create(tx: Tx) -> Volume:
        mount_ids = dict.fromkeys(inventory.regions(tx)) | mounts.only_one_by_region(tx)
        return storage.create(
            tx, caller, body.name, body.region, mount_ids, is_private=body.private
        )

    return idempotency.run(Volume, body, create, Permission.RUN_JOBS)


@router.delete("/volumes/{volume}")
def delete_volume(volume: str, platform: CurrentPlatform, caller: CurrentCaller) -> Volume:
    """With its files and snapshots. Refused while an unfinished job names it."""
    with platform.write() as tx:
        return volumes.delete(tx, caller, volume)
