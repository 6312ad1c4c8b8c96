"""The client's `storage`: code, outputs and checkpoints. `volumes.usage()` gives their totals."""

from collections.abc import Iterator

from gardu import models
from gardu.client.transport import Transport, path


class StorageClient:
    def __init__(self, http: Transport) -> None:
        self._http = http

    def code(self, *, limit: int | None = None) -> Iterator[models.Code]:
        """Every upload, newest first."""
        return self._http.items(models.Code, "/v1/code", limit)

    def jobs(self, *, limit: int | None = None) -> Iterator[models.JobStorage]:
        """Those that have outputs or checkpoints, newest first."""
        return self._http.items(models.JobStorage, "/v1/storage/jobs", limit)

    def delete_code(self, code_id: str) -> models.Code:
        return self._http.delete(models.Code, path("/v1/code/{}", code_id))

    def delete_outputs(self, job_id: str) -> models.Deleted:
        return self._http.delete(models.Deleted, path("/v1/jobs/{}/outputs", job_id))

    def delete_checkpoints(self, job_id: str) -> models.Deleted:
        return self._http.delete(models.Deleted, path("/v1/jobs/{}/checkpoints", job_id))
