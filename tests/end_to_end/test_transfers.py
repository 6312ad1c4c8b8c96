import json
import random
import signal
import sqlite3
from contextlib import closing

from gardu.files.chunks import CHUNK_BYTES
from tests.support.file_server import Certificate, FileServer
from tests.support.processes import GARDU, Service, clean_env, gardu
from tests.support.stacks import Embedded


def sql(stack, statement):
    with closing(sqlite3.connect(stack.data_dir / "gardu.db", timeout=60)) as database, database:
        return database.execute(statement).fetchall()


def test_an_import_outlives_its_command_and_a_killed_worker(tmp_path):
    certificate, data = Certificate(tmp_path), random.Random(1).randbytes(CHUNK_BYTES + 2000)
    site = FileServer(certificate)
    site.files["/big"], site.stall_at = data, CHUNK_BYTES + 1000
    stack = Embedded(tmp_path, nodes=0, allowed_destinations=site.address)
    stack.env |= {"SSL_CERT_FILE": certificate.file, "no_proxy": "*"}
    with closing(site), stack:
        customer = stack.customer()
        customer.volumes.create("data")
        env = {"GARDU_URL": stack.url, "GARDU_API_KEY": customer.key}
        arguments = "volume", "import", "data:/in/", f"{site.url}/big"
        command = Service([*GARDU, *arguments], tmp_path / "cli.txt", env=clean_env(**env))
        try:
            command.until(lambda: sql(stack, "SELECT * FROM fetched_chunks"), "the import")
        finally:
            status = command.stop(signal.SIGINT)
        [transfer] = customer.transfers.list()
        assert (status, transfer.state) == (130, "running")
        assert f"gardu volume transfer cancel {transfer.id}" in command.log_file.read_text()

        stack.services["up"].kill(with_descendants=True)
        sql(stack, "UPDATE volume_transfers SET due_at = created_at")  # Its lease runs out.
        stack.start()
        followed = gardu("volume", "transfer", "follow", transfer.id, **env)
        assert followed.stdout.startswith("Imported 1 file, 16 MiB, to data:/in/."), followed
        assert site.starts() == [0, 0, CHUNK_BYTES]
        customer.volumes.download("data", "/in/big", tmp_path / "big")
        assert (tmp_path / "big").read_bytes() == data

        detached = gardu(*arguments, "--detach", **env).stdout.strip()
        assert customer.transfers.wait(detached).moved_bytes == 0
        failed = gardu("volume", "import", "data:/", f"{site.url}/absent", "--json", **env)
        assert (failed.returncode, json.loads(failed.stdout)["state"]) == (4, "failed")
        assert failed.stderr == f"error: 127.0.0.1 has no '{site.url}/absent' (404).\n"
        stack.assert_sound()
