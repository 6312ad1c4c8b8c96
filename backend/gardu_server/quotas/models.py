from sqlalchemy import ForeignKey
from sqlalchemy.orm import Mapped, mapped_column

from gardu_server.core.tables import Key, Table


class Quota(Table):
    __tablename__ = "quotas"

    org_id: Mapped[Key] = mapped_column(ForeignKey("orgs.id"))
    max_gpus: Mapped[int | None]
    max_queued_jobs: Mapped[int | None]
    max_gpu_hours_per_month: Mapped[float | None]
    max_storage_gb: Mapped[float | None]
