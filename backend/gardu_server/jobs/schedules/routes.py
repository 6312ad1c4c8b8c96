from pydantic import Field

from gardu.models import Page, Schedule, ScheduledRun, TimeZone
from gardu.spec.fields import Input, Name
from gardu_server.http.routing import CurrentPlatform, Paging, page
from gardu_server.identity.auth import CurrentCaller, customer_router
from gardu_server.jobs.schedules import service, time_zones

router = customer_router("schedules")


class TimeZoneIn(Input):
    time_zone: Name = Field(description="WIB, WITA, WIT, or a name such as `Europe/Amsterdam`.")


@router.get("/schedules")
def list_schedules(
    platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[Schedule]:
    """To make or replace one, send a spec that has a `schedule` to `POST /v1/jobs`."""
    with platform.read() as tx:
        return page(service.list_schedules(tx, caller, paging), Schedule)


@router.get("/schedules/{schedule_id}")
def get_schedule(schedule_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Schedule:
    with platform.read() as tx:
        return service.get(tx, caller, schedule_id)


@router.get("/schedules/{schedule_id}/runs")
def list_schedule_runs(
    schedule_id: str, platform: CurrentPlatform, caller: CurrentCaller, paging: Paging
) -> Page[ScheduledRun]:
    """Newest first, with those that were skipped or refused."""
    with platform.read() as tx:
        return page(service.list_runs(tx, caller, schedule_id, paging), ScheduledRun)


@router.post("/schedules/{schedule_id}/pause")
def pause_schedule(schedule_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Schedule:
    """A job that it has submitted goes on. Safe to repeat."""
    with platform.write() as tx:
        return service.pause(tx, caller, schedule_id)


@router.post("/schedules/{schedule_id}/resume")
def resume_schedule(schedule_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Schedule:
    """From its next time on, in the caller's name. Safe to repeat."""
    with platform.write() as tx:
        return service.resume(tx, caller, schedule_id)


@router.delete("/schedules/{schedule_id}")
def delete_schedule(schedule_id: str, platform: CurrentPlatform, caller: CurrentCaller) -> Schedule:
    """A job that it has submitted goes on. Safe to repeat."""
    with platform.write() as tx:
        return service.delete(tx, caller, schedule_id)


@router.get("/time-zone")
def get_time_zone(platform: CurrentPlatform, caller: CurrentCaller) -> TimeZone:
    """That of the organisation's schedules. Until it is set, the operator's."""
    with platform.read() as tx:
        return service.time_zone(tx, caller)


@router.put("/time-zone")
def set_time_zone(body: TimeZoneIn, platform: CurrentPlatform, caller: CurrentCaller) -> TimeZone:
    """It moves the next run of every schedule. Bills keep the operator's zone."""
    zone = time_zones.named(body.time_zone)
    with platform.write() as tx:
        return service.set_time_zone(tx, caller, zone)
