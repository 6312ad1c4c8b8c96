"""The Celery app, and its worker as a thread beside the process's other services."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import structlog
from celery import Celery

from gardu_server.core.loop import suppress_and_log
from gardu_server.core.platform import Platform
from gardu_worker import provisioner
from gardu_worker.tasks import TASKS

log = structlog.get_logger()

_THREADS = 8 + provisioner.THREADS
_REDIS_OPTIONS = {"socket_connect_timeout": 1, "max_retries": 0}
# Kombu's in-memory transport can only poll, and a job's start waits for the next poll.
_MEMORY_OPTIONS = {"polling_interval": 0.02}
_STOP_TIMEOUT_SECONDS = 3


def create_app(platform: Platform) -> Celery:
    app = Celery("gardu", set_as_current=False)
    url = platform.settings.redis_url or "memory://localhost/"
    transport_options = _REDIS_OPTIONS if platform.settings.redis_url else _MEMORY_OPTIONS
    app.conf.update(
        # Both, since a CELERY_BROKER_URL meant for another program would override broker_url.
        broker_read_url=url,
        broker_write_url=url,
        broker_transport_options=transport_options,
        broker_connection_max_retries=None,
        broker_connection_retry_on_startup=True,
        task_default_queue="gardu",
        task_ignore_result=True,
        # The outbox is what makes delivery reliable, so Celery need neither retry nor hold back.
        task_publish_retry=False,
        worker_prefetch_multiplier=0,
        worker_enable_remote_control=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    for name in TASKS:
        app.task(name=name, shared=False, lazy=False)(_as_task(name, platform))
    return app


def _as_task(name: str, platform: Platform) -> Callable[[str], None]:
    def task(subject_id: str) -> None:
        with suppress_and_log(name, subject_id=subject_id):
            TASKS[name](platform, subject_id)

    return task


@contextmanager
def running_worker(platform: Platform) -> Iterator[None]:
    app = create_app(platform)
    app.set_default()  # The pool's threads look their tasks up in the default app.
    fallback = ThreadPoolExecutor(_THREADS, "task")

    def send(task: str, subject_id: str) -> None:
        try:
            app.tasks[task].apply_async((subject_id,))
        except Exception as error:
            log.warning("the broker is away; running a task here", task=task, error=str(error))
            fallback.submit(app.tasks[task].run, subject_id)

    controller: Any = app.WorkController
    worker = controller(
        pool_cls="threads",
        concurrency=_THREADS,
        use_eventloop=False,  # Celery's event loop and its thread pool do not wake each other.
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )
    threading.Thread(target=worker.start, name="celery", daemon=True).start()
    platform.send_task = send
    try:
        yield
    finally:
        platform.send_task = None
        fallback.shutdown(cancel_futures=True)
        # `stop` waits for the broker and for running tasks, and either may hang.
        stopping = threading.Thread(target=worker.stop, daemon=True)
        stopping.start()
        stopping.join(_STOP_TIMEOUT_SECONDS)
