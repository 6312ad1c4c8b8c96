import gc
import os
import shutil
import sqlite3
from contextlib import closing
from functools import partial

import pytest
from hypothesis import HealthCheck, settings
from sqlalchemy import Pool, create_engine, event

from gardu_server.core import engines
from gardu_server.core.settings import Settings
from gardu_server.ops.schema import open_platform
from tests.support.processes import ROOT
from tests.support.servers import Postgres
from tests.support.stacks import Stack
from tests.support.warm import WarmPython
from tests.support.world import World

# Folders whose tests need a server, but test nothing of its database.
ON_SQLITE_ONLY = ("agent/", "sdk/")
# Locks, races and the ledger. `make test` leaves the other runs on PostgreSQL to `test-postgresql`.
ALWAYS_ON_BOTH = ("server/app/", "server/core/", "server/billing/test_ledger.py")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure():
    gc.set_threshold(200_000)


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


@pytest.fixture(scope="session", autouse=True)
def _imports_are_paid_once():
    with WarmPython.allowed():
        yield


@event.listens_for(Pool, "checkout")
def _skip_fsync(connection, *_):
    if isinstance(connection, sqlite3.Connection):
        connection.execute("PRAGMA synchronous=OFF")


def _needs_every_case(item):
    """Also true of a test that names its databases, so may have cases that SQLite does not run."""
    names_databases = any("new_database" in m.args[0] for m in item.iter_markers("parametrize"))
    return names_databases or item.get_closest_marker("every_case_on_postgresql")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """PostgreSQL repeats a server test's first case: the others send the same statements."""
    kept, repeated = [], set()
    for item in items:
        database = item.callspec.params.get("new_database") if hasattr(item, "callspec") else None
        if database == "postgresql":
            path = item.path.relative_to(ROOT / "tests").as_posix()
            if path.startswith(ON_SQLITE_ONLY):
                continue
            if not path.startswith(ALWAYS_ON_BOTH):
                item.add_marker("repeat_on_postgresql")
                is_later_case = path.startswith("server/") and item.function in repeated
                if is_later_case and not _needs_every_case(item):
                    continue
                repeated.add(item.function)
        kept.append(item)
    items[:] = kept


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """A failure shows how the logs of the test's platform end, since CI keeps no files."""
    report = yield
    if report.failed:
        for stack in (value for value in item.funcargs.values() if isinstance(value, Stack)):
            report.sections += [(str(f), f.read_text()[-1500:]) for f in stack.log_files()]
    return report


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


def _migrated(**places):
    open_platform(Settings(**places), migrate=True).close()
    return places["data_dir"], places.get("database_url")


@pytest.fixture(scope="session")
def sqlite_template(tmp_path_factory):
    return _migrated(data_dir=tmp_path_factory.mktemp("template"))


@pytest.fixture(scope="session")
def postgresql_template(tmp_path_factory, postgres):
    return _migrated(
        data_dir=tmp_path_factory.mktemp("template"), database_url=postgres.new_database()
    )


@pytest.fixture(scope="session", params=["sqlite", "postgresql"])
def new_database(request, tmp_path_factory):
    """Makes settings for a new, migrated database, copied from one that Alembic made."""
    template, template_url = request.getfixturevalue(f"{request.param}_template")
    server = template_url and request.getfixturevalue("postgres")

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
