"""`gardu up` starts whatever has become of its own nodes."""

import shutil

from tests.support.jobs import run
from tests.support.processes import eventually, gardu
from tests.support.stacks import Embedded


def test_it_starts_after_a_revocation_a_drain_and_a_lost_credential(tmp_path):
    with Embedded(tmp_path, nodes=3) as stack:
        files = [stack.data_dir / f"nodes/local-{n}/credential" for n in range(3)]
        revoked = files[0].read_text()
        stack.admin.revoke_node("local-0")
        stack.admin.drain("local-1")
        stack.services["up"].stop()
        files[2].unlink()
        stack.start()
        eventually(lambda: stack.node_states()["local-0"] == "cordoned", "the revoked node's end")
        assert list(stack.node_states().values()) == ["cordoned", "drained", "ready"]
        log_file = stack.services["up"].log_file
        eventually(lambda: "gardu admin resume local-0" in log_file.read_text(), "the remedy")
        stack.admin.resume("local-0")
        eventually(lambda: stack.node_states()["local-0"] == "ready", "the resumed node")
        assert files[0].read_text() != revoked


def test_it_starts_with_new_keys_after_a_restore_whose_journal_is_gone(tmp_path):
    with Embedded(tmp_path, nodes=1) as stack:
        old = stack.credentials
        assert not gardu("admin", "backup", tmp_path / "b", "--data-dir", stack.data_dir).returncode
        stack.services["up"].stop()
        (stack.data_dir / "nodes").rename(tmp_path / "nodes")
        shutil.rmtree(stack.data_dir)
        restored = gardu("admin", "restore", tmp_path / "b", "--data-dir", stack.data_dir)
        assert "take-over" in restored.stderr
        assert "on hold" in restored.stderr
        (tmp_path / "nodes").rename(stack.data_dir / "nodes")
        stack.start()
        assert stack.credentials["admin_key"] != old["admin_key"]
        assert run(stack.client(stack.credentials["demo_key"]), "true")[0].state == "succeeded"
