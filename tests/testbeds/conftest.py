"""Tests on real engines. They need root and minutes, so they run only when named."""

import os

from tests.testbeds.commands import HERE


def pytest_ignore_collect(collection_path, config):
    named = ((config.invocation_params.dir / argument).resolve() for argument in config.args)
    if not any(path.is_relative_to(HERE) for path in named):
        return True
    # A folder's tests belong inside the testbed of that name, and the others outside any testbed.
    folder = collection_path if collection_path.is_dir() else collection_path.parent
    if collection_path != HERE and folder != HERE / os.environ.get("TESTBED", ""):
        return True
    return None
