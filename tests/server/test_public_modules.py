"""Each server package lists in `PUBLIC_MODULES` what the others and the worker may import."""

import pkgutil
from importlib import import_module

import grimp
import pytest

import gardu_server

PACKAGES = [found.name for found in pkgutil.iter_modules(gardu_server.__path__) if found.ispkg]


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("gardu_server", "gardu_worker", cache_dir=None)


def public_modules(package):
    return set(import_module(f"gardu_server.{package}").PUBLIC_MODULES)


def outside_importers(graph, package):
    """Each module of the package that is imported from outside it, with who imports it."""
    prefix = f"gardu_server.{package}."
    found = {}
    for module in graph.find_descendants(f"gardu_server.{package}"):
        importers = graph.find_modules_that_directly_import(module)
        outsiders = sorted(name for name in importers if not name.startswith(prefix))
        if outsiders:
            found[module.removeprefix(prefix)] = outsiders
    return found


@pytest.mark.parametrize("package", PACKAGES)
def test_only_public_modules_are_imported_from_outside(graph, package):
    used, public = outside_importers(graph, package), public_modules(package)
    assert {module: used[module] for module in used.keys() - public} == {}


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_module_is_used_from_outside(graph, package):
    assert public_modules(package) - outside_importers(graph, package).keys() == set()


@pytest.mark.parametrize("package", PACKAGES)
def test_tables_are_private(package):
    assert [name for name in public_modules(package) if "models" in name.split(".")] == []
