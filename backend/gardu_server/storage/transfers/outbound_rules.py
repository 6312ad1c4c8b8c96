"""Where a transfer may connect: where a job may, with the worker's machine in the node's place."""

from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Interface, IPv6Interface, ip_network

from gardu.messages import Message
from gardu.models import NetworkSettings
from gardu.spec.destination import MAIL_PORTS, NODE_LOCAL_RANGES, Destination, Network
from gardu_server.notifications import address_guard
from gardu_server.notifications.address_guard import Address, Resolver
from gardu_server.storage.transfers.errors import Failed, shown

Interface = IPv4Interface | IPv6Interface
OUTBOUND_OFF = "outbound_off"


def require_outbound(network: NetworkSettings) -> None:
    if not network.outbound_enabled:
        raise Failed(OUTBOUND_OFF, Message("transfers.outbound_off"))


@dataclass(frozen=True)
class Rules:
    allowed: Sequence[Destination]
    own_interfaces: Sequence[Interface]

    def addresses_of(
        self, scheme: str, host: str, port: int, network: NetworkSettings, resolver: Resolver
    ) -> list[Address]:
        """All of the host's addresses, if each may be reached. Connect to these only."""
        require_outbound(network)
        entries = [to for to, only_port in self.allowed if only_port in (None, port)]
        opened = [entry for entry in entries if not isinstance(entry, str)]
        is_named = host.rstrip(".") in (to.rstrip(".") for to in entries if isinstance(to, str))
        if is_named:
            opened += [ip_network(address) for address in resolver(host)]
        facts = {"host": shown(host), "port": port}
        barred = Failed("not_allowed", Message("transfers.not_allowed", **facts))
        try:
            found = address_guard.addresses_of(host, opened, resolver)
        except address_guard.PrivateAddress:
            raise barred from None
        is_mail_closed = port in MAIL_PORTS and not network.mail_allowed
        is_opened = is_named or bool(found)
        for address in map(address_guard.unwrapped, found):
            holding = [entry for entry in opened if address in entry]
            if self._is_barred(address, holding, is_mail_closed):
                raise barred
            is_opened = is_opened and bool(holding)
        if scheme != "https" and not is_opened:
            raise Failed("not_allowed", Message("transfers.not_encrypted", **facts))
        return found

    def _is_barred(self, address: Address, holding: list[Network], is_mail_closed: bool) -> bool:
        """Only an entry for exactly that address opens this machine, its link or a mail port."""
        if any(entry.num_addresses == 1 for entry in holding):
            return False
        if is_mail_closed or any(address in local for local in NODE_LOCAL_RANGES):
            return True
        if any(address == own.ip for own in self.own_interfaces):
            return True
        return not holding and any(address in own.network for own in self.own_interfaces)
