"""The embedded set-up's broker: Kombu's in-memory transport, made to wake instead of poll."""

import threading
from typing import Any

from kombu.transport import memory

_arrivals = threading.Condition()
_LONGEST_WAIT_SECONDS = 0.25  # The worker notices a request to stop only between waits.


class Channel(memory.Channel):
    def _put(self, queue: str, message: Any, **options: Any) -> None:
        with _arrivals:
            super()._put(queue, message, **options)
            _arrivals.notify_all()

    def _get_many(self, queues: list[str], timeout: float | None = None) -> None:
        with _arrivals:
            filled = _arrivals.wait_for(
                lambda: [queue for queue in queues if self._size(queue)], _LONGEST_WAIT_SECONDS
            )
            if not filled:
                raise TimeoutError
            message = self._get(filled[0])
        self.connection._deliver(message, filled[0])


class Transport(memory.Transport):
    Channel = Channel
