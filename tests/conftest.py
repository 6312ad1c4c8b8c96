import gc
import os
import shutil
from contextlib import closing
from functools import partial

import pytest
from hypothesis import HealthCheck, settings
from sqlalchemy import create_engine

from gardu_server.core import engines
from gardu_server.core.settings import Settings
from gardu_server.ops.schema import open_platform
from tests.support.processes import ROOT
from tests.support.servers import Postgres
from tests.support.world import World

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The libraries that tests import are a large heap, which the collector need not go through."""
    gc.freeze()
    gc.set_threshold(50_000)


class SharedStatements(dict):
    """SQLAlchemy's cache of compiled SQL, keyed by the kind of database and not by each engine."""

    def get(self, key):
        return super().get((key[0].name, *key[1:]))

    def __setitem__(self, key, compiled):
        super().__setitem__((key[0].name, *key[1:]), compiled)


@pytest.fixture(scope="session", autouse=True)
def _statements_are_compiled_once():
    """Every test has a database of its own, and would spend much of its time compiling SQL."""
    options = {"compiled_cache": SharedStatements()}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(engines, "create_engine", partial(create_engine, execution_options=options))
        yield


def pytest_collection_modifyitems(items):
    """The long files first, so that parallel workers end together on the short ones."""
    items.sort(key=lambda item: item.path.parent.name not in ("end_to_end", "simulation", "train"))


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("GARDU_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_CONFIG_HOME", "/nonexistent")


@pytest.fixture(scope="session")
def postgres():
    # Tests kill processes, never the machine, so what is written need not reach the disk.
    with closing(Postgres(fsync="off")) as server:
        yield server


@pytest.fixture(scope="session", params=["sqlite", "postgresql"])
def new_database(request, tmp_path_factory):
    """Makes settings for a new, migrated database, copied from one that Alembic made."""
    template = tmp_path_factory.mktemp("template")
    server = request.getfixturevalue("postgres") if request.param == "postgresql" else None
    template_url = server and server.new_database()
    open_platform(Settings(data_dir=template, database_url=template_url), migrate=True).close()

    def make():
        data_dir = shutil.copytree(template, tmp_path_factory.mktemp("data"), dirs_exist_ok=True)
        return {"data_dir": data_dir, "database_url": server and server.new_database(template_url)}

    make.drop = server and server.drop_database
    return make


@pytest.fixture
def new_world(new_database):
    worlds, urls = [], []

    def make(**options):
        database = new_database()
        urls.append(database["database_url"])
        worlds.append(World(**database, **options))
        return worlds[-1]

    yield make
    for world in worlds:
        world.close()
    for url in filter(None, urls):
        new_database.drop(url)


@pytest.fixture
def world(new_world):
    return new_world()


@pytest.fixture
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the recorded data in ../shared/data is absent")
    return folder
