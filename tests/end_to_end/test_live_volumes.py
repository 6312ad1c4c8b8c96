"""Volumes and outputs while their jobs run, with a shared folder and with none."""

from contextlib import closing

import pytest

from tests.support.file_model import Model
from tests.support.two_nodes import two_nodes


@pytest.fixture(scope="module", params=["shared", "apart"])
def nodes(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    shared_dir = folder / "shared" if request.param == "shared" else None
    with two_nodes(folder, [shared_dir] * 2) as stack:
        stack.is_on_mount = shared_dir is not None
        yield stack


def test_no_saved_file_is_lost_or_torn_whatever_is_killed(nodes, tmp_path):
    with closing(Model(nodes, tmp_path, seed=1, is_on_mount=nodes.is_on_mount)) as model:
        model.change(40)
        model.hold_files_open()
        for fault in model.kill_agent, model.kill_server, model.snapshot, model.lose_node:
            model.change(15)
            fault()
        model.close_files()
        model.change(15)
        model.hold_files_open()
        model.change(15)
        model.end()
    print(model.done, model.worst_seconds)
