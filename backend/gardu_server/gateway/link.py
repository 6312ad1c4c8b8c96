"""One agent's connection, apart from the socket that carries it."""

from gardu.protocol import Desired, Hello, LogPiece, Report
from gardu_server.core.platform import Platform
from gardu_server.fleet import nodes
from gardu_server.gateway.watchdog import Watchdog
from gardu_server.jobs import reports


class Link:
    def __init__(self, platform: Platform, watchdog: Watchdog, node_id: str, hello: Hello) -> None:
        self._platform = platform
        self._watchdog = watchdog
        self.node_id = node_id
        with platform.write() as tx:
            self._connection_id = nodes.connect(tx, node_id, hello)

    def desired(self) -> Desired | None:
        """What the node should run, or None if this connection no longer speaks for it."""
        with self._platform.read() as tx:
            if nodes.is_replaced(tx, self.node_id, self._connection_id):
                return None
            return Desired(
                assignments=reports.assignments(tx, self.node_id),
                heartbeat_seconds=self._watchdog.heartbeat_seconds,
            )

    def receive(self, message: Report | LogPiece) -> None:
        self._watchdog.hear(self.node_id)
        if isinstance(message, LogPiece):
            with self._platform.write() as tx:
                reports.apply_log(tx, self.node_id, message)
            return
        if message.leaving:
            self.close()
        for report in message.attempts:
            with self._platform.write() as tx:
                reports.apply(tx, self.node_id, report)
            self._watchdog.hear(self.node_id)

    def close(self) -> None:
        with self._platform.write() as tx:
            nodes.disconnect(tx, self.node_id, self._connection_id)
