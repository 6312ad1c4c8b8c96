"""What counts as broken hardware."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gardu.files.private import write_private
from gardu.messages import Message
from gardu_agent.hardware.infiniband import Port
from gardu_agent.hardware.vendor import Fault, Reading

BASELINE_FILE = "links.json"


class Baseline:
    """The links that this node has had up. It is saved, so a restart does not hide a dead one."""

    def __init__(self, data_dir: Path | None) -> None:
        self._file = data_dir and data_dir / BASELINE_FILE
        self.links_up: dict[str, int] = {}  # By device.
        self.ports: list[str] = []
        with suppress(OSError, ValueError, TypeError):
            self.links_up, self.ports = json.loads(self._file.read_bytes() if self._file else "")

    def learn(self, readings: Sequence[Reading], ports: Sequence[Port]) -> None:
        links_up = {
            str(device): max(reading.links_up or 0, self.links_up.get(str(device), 0))
            for device, reading in enumerate(readings)
        }
        names = sorted({*self.ports, *(port.name for port in ports if port.is_active)})
        if (links_up, names) != (self.links_up, self.ports):
            self.links_up, self.ports = links_up, names
            if self._file:
                with suppress(OSError):
                    write_private(self._file, json.dumps([links_up, names]))


def find(readings: Sequence[Reading], ports: Sequence[Port], baseline: Baseline) -> Iterator[Fault]:
    for device, reading in enumerate(readings):
        had = baseline.links_up.get(str(device), 0)
        if reading.is_missing:
            yield Fault(Message("agent.gpu_missing", device=device), device)
        elif reading.uncorrected_errors:
            yield Fault(Message("agent.gpu_memory_errors", device=device), device)
        elif reading.links_up is not None and reading.links_up < had:
            what = Message("agent.gpu_links_down", device=device, up=reading.links_up, total=had)
            yield Fault(what, device, is_link=True)
    for name in sorted(set(baseline.ports) - {port.name for port in ports if port.is_active}):
        yield Fault(Message("agent.port_down", port=name), is_link=True)
