"""What an operator is told of a node's protections, and of whom it therefore serves."""

from typing import Any

from gardu import models as answers
from gardu.messages import Message
from gardu.protocol.agent import MissingProtection, Protection
from gardu_server.core.translation import translate
from gardu_server.fleet.machines import Machine
from gardu_server.fleet.models import Node
from gardu_server.fleet.nodes import NodeState

_HAS_CONNECTED = NodeState.READY, NodeState.LOST


def describe(node: Node, machine: Machine | None, is_single_use: bool) -> dict[str, Any]:
    """The fields of `answers.Node`. `machine` is its own, if that serves one organisation."""
    is_known = node.missing_protections is not None or node.state in _HAS_CONNECTED
    missing = _missing(node) if is_known else []
    lacking = {one.protection for one in missing}
    sharing = None if is_single_use else _sharing(node, machine, is_known)
    return {
        "protections": [name for name in Protection if is_known and name not in lacking],
        "missing_protections": [
            answers.MissingProtection(
                protection=one.protection, reason=translate(one.reason), fix=translate(one.fix)
            )
            for one in missing
        ],
        "sharing": sharing[0] if sharing else None,
        "sharing_reason": translate(sharing[1]) if sharing else None,
    }


def _missing(node: Node) -> list[MissingProtection]:
    if node.missing_protections is not None:
        return [MissingProtection.model_validate(one) for one in node.missing_protections]
    reason, fix = Message("fleet.agent_has_no_protections"), Message("fleet.upgrade_agent")
    return [MissingProtection(protection=name, reason=reason, fix=fix) for name in Protection]


def _sharing(node: Node, machine: Machine | None, is_known: bool) -> tuple[str, Message]:
    is_waived = node.runtime == "process"
    if machine is None and is_waived:
        return "trusted", Message("fleet.sharing_trusted")
    if machine is None:
        expected = Message("fleet.sharing_expected")
        return "shared", Message("fleet.sharing_shared") if is_known else expected
    if machine.is_for_first_org:
        return "first_org", Message("fleet.sharing_first_org")
    if not is_known:
        return "one_org", Message("fleet.sharing_unknown")
    if node.is_protected or is_waived:
        return "one_org", Message("fleet.sharing_beside_unprotected")
    return "one_org", Message("fleet.sharing_one_org")
