"""A node's RDMA ports, InfiniBand and RoCE alike, as the kernel lists them."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_FULL_MEMBER = 0x8000  # Two limited members of a partition cannot talk to each other.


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


def pkey_index(port: Port, pkey: int, sys_root: Path = Path("/sys")) -> int | None:
    """Its place in the port's table, if the port is a full member of that partition."""
    table = sys_root / f"class/infiniband/{port.device}/ports/{port.number}/pkeys"
    wanted = f"{pkey | _FULL_MEMBER:#06x}"
    return min((int(e.name) for e in table.glob("[0-9]*") if _words(e) == [wanted]), default=None)


def is_shared_between_namespaces(sys_root: Path = Path("/sys")) -> bool:
    """The kernel's default. In exclusive mode, a device is in one network namespace only."""
    return _words(sys_root / "module/ib_core/parameters/netns_mode") != ["N"]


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
