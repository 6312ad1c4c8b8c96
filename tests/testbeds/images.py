"""deploy/Dockerfile, and stand-ins for the official images, so that no registry is needed."""

import shutil
import tempfile
from functools import partial
from pathlib import Path

from alembic.script import ScriptDirectory

from tests.support.processes import ROOT
from tests.testbeds import downloads, job_image
from tests.testbeds.bed import Bed
from tests.testbeds.cache import cached
from tests.testbeds.commands import HERE
from tests.testbeds.engine import Engine

SERVER_IMAGE = "localhost/gardu:test"
NEXT_IMAGE = "localhost/gardu:next"
NEXT_REVISION = "next"
# As the variables that make docker-compose.yml use them.
STAND_INS = {
    f"{name.upper()}_IMAGE": f"stand-in-{name}" for name in ("base", "postgres", "redis", "caddy")
}
_DOCKERFILE = ROOT / "deploy/Dockerfile"
_BUILD = ["build", ROOT, f"--file={_DOCKERFILE}", "--build-arg=BASE_IMAGE=stand-in-base"]


def kept_images():
    """For an Engine to start with. Compose then finds its own build in the engine's cache."""
    files = [_DOCKERFILE, ROOT / "pyproject.toml", *sorted((HERE / "stand_ins").glob("*"))]
    systems = {"debian": downloads.debian(servers=True), "python": downloads.debian(servers=False)}
    wheels = downloads.wheels("server", "agent")
    inputs = [systems, wheels, [file.read_text() for file in files]]
    layers = cached("server-layers", inputs, partial(_build_layers, systems, wheels))
    return cached("server-image", [layers, job_image.source()], partial(_build, layers))


def archive():
    """For containerd: this version, and one that has a migration more."""
    kept = kept_images()
    return cached("server-archive", kept, partial(_save, kept)) / "images.tar"


def next_migration():
    head = ScriptDirectory(str(ROOT / "migrations/gardu_migrations")).get_current_head()
    return f"revision, down_revision = {NEXT_REVISION!r}, {head!r}\ndef upgrade(): pass\n"


def _save(kept, folder):
    with Bed() as bed:
        engine = Engine(bed, kept)
        bed.write("next/next.py", next_migration())
        versions = "/opt/gardu/lib/python3.11/site-packages/gardu_migrations/versions/"
        recipe = bed.write("next/Dockerfile", f"FROM {SERVER_IMAGE}\nCOPY next.py {versions}")
        engine.docker("build", "--tag", NEXT_IMAGE, recipe.parent)
        engine.docker("save", "--output", folder / "images.tar", SERVER_IMAGE, NEXT_IMAGE)


def _build_layers(systems, wheels, folder):
    with Bed() as bed, tempfile.TemporaryDirectory() as context:
        engine = Engine(bed)
        for name, system in systems.items():
            engine.docker("import", system, f"stand-in-{name}")
        shutil.copytree(HERE / "stand_ins", context, dirs_exist_ok=True)
        shutil.copytree(wheels, Path(context, "wheels"))
        for image in STAND_INS.values():
            engine.docker("build", "--target", image, "--tag", image, context)
        engine.docker(*_BUILD, "--target=dependencies")
        engine.keep_images(folder)


def _build(layers, folder):
    with Bed() as bed:
        engine = Engine(bed, layers)
        engine.docker(*_BUILD, f"--tag={SERVER_IMAGE}")
        engine.keep_images(folder)
