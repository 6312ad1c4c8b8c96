import queue
import threading

from gardu_worker import celery_app
from tests.support.processes import eventually
from tests.support.recovery import on_sqlite


@on_sqlite
def test_the_embedded_worker_runs_tasks_and_stops(world, monkeypatch):
    def celery_threads():
        return [thread for thread in threading.enumerate() if thread.name == "celery"]

    done = queue.Queue()
    monkeypatch.setitem(celery_app.TASKS, "test", lambda _, subject_id: done.put(subject_id))
    with celery_app.running_worker(world.platform):
        world.platform.send_task("test", "job_1")
        assert done.get(timeout=60) == "job_1"
        assert celery_threads()
    assert world.platform.send_task is None
    eventually(lambda: not celery_threads(), "the worker's end")
