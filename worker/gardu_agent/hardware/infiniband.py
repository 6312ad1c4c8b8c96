"""A node's RDMA ports, InfiniBand and RoCE alike, as the kernel lists them."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Port:
    device: str
    number: int
    is_active: bool
    is_ethernet: bool
    rate_gbit: float

    @property
    def name(self) -> str:
        return f"{self.device}:{self.number}"


def ports(sys_root: Path = Path("/sys")) -> list[Port]:
    found = [
        Port(
            device=folder.parent.parent.name,
            number=int(folder.name),
            is_active=_words(folder / "state")[-1:] == ["ACTIVE"],  # `4: ACTIVE`
            is_ethernet=_words(folder / "link_layer") == ["Ethernet"],
            rate_gbit=_rate_gbit(folder / "rate"),
        )
        for folder in sys_root.glob("class/infiniband/*/ports/*")
        if folder.name.isdecimal()
    ]
    # Shorter names first, so that mlx5_2 comes before mlx5_10.
    return sorted(found, key=lambda port: (len(port.device), port.device, port.number))


def device_files(dev_root: Path = Path("/dev")) -> list[str]:
    """What verbs and rdma_cm open. Never umad or issm, with which a job could manage the fabric."""
    folder = dev_root / "infiniband"
    return sorted(str(file) for name in ("uverbs[0-9]*", "rdma_cm") for file in folder.glob(name))


def _rate_gbit(file: Path) -> float:
    with suppress(IndexError, ValueError):
        return float(_words(file)[0])  # `400 Gb/sec (4X NDR)`
    return 0.0


def _words(file: Path) -> list[str]:
    with suppress(OSError):  # The rate of a port that is down may not be readable.
        return file.read_text().split()
    return []
