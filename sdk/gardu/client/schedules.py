"""Schedules, reached as `Client.schedules`. `Client.submit` makes one."""

from collections.abc import Iterator

from gardu import models
from gardu.client.transport import Transport, path


class ScheduleClient:
    def __init__(self, http: Transport) -> None:
        self._http = http

    def __iter__(self) -> Iterator[models.Schedule]:
        return self._http.items(models.Schedule, "/v1/schedules")

    def get(self, schedule_id: str) -> models.Schedule:
        return self._http.get(models.Schedule, path("/v1/schedules/{}", schedule_id))

    def runs(self, schedule_id: str, *, limit: int | None = None) -> Iterator[models.ScheduledRun]:
        """Newest first, with those that were skipped or refused."""
        route = path("/v1/schedules/{}/runs", schedule_id)
        return self._http.items(models.ScheduledRun, route, limit)

    def pause(self, schedule_id: str) -> models.Schedule:
        return self._http.post(models.Schedule, path("/v1/schedules/{}/pause", schedule_id))

    def resume(self, schedule_id: str) -> models.Schedule:
        return self._http.post(models.Schedule, path("/v1/schedules/{}/resume", schedule_id))

    def delete(self, schedule_id: str) -> models.Schedule:
        return self._http.delete(models.Schedule, path("/v1/schedules/{}", schedule_id))

    def time_zone(self) -> models.TimeZone:
        return self._http.get(models.TimeZone, "/v1/time-zone")

    def set_time_zone(self, time_zone: str) -> models.TimeZone:
        """WIB, WITA, WIT, or a name such as Europe/Amsterdam. It applies to every schedule."""
        return self._http.put(models.TimeZone, "/v1/time-zone", time_zone=time_zone)
