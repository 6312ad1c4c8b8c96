"""The images that Compose, systemd and Kubernetes run, built so that no registry is needed.

They are the server's, a job image with the agent but no torch, and stand-ins for official images.
"""

from functools import partial

from alembic.script import ScriptDirectory

from tests.support.processes import ROOT
from tests.testbeds import downloads, job_image
from tests.testbeds.cache import cached
from tests.testbeds.commands import HERE
from tests.testbeds.docker_engine import DockerEngine
from tests.testbeds.testbed import ADDRESS, Testbed

SERVER_IMAGE = "localhost/gardu:test"
NEXT_IMAGE = "localhost/gardu:next"
NEXT_REVISION = "next"
AGENT_IMAGE = "localhost/gardu-agent:test"
SANDBOX_IMAGE = "localhost/gardu-sandbox:test"
POD_IMAGES = [SERVER_IMAGE, NEXT_IMAGE, AGENT_IMAGE, SANDBOX_IMAGE]
# As the variables that make docker-compose.yml use them.
STAND_INS = {
    f"{name.upper()}_IMAGE": f"stand-in-{name}" for name in ("base", "postgres", "redis", "caddy")
}
_SERVER_DOCKERFILE, _JOB_DOCKERFILE = ROOT / "deploy/Dockerfile", ROOT / "deploy/job.Dockerfile"
_BUILD = ["build", ROOT, "--build-arg=BASE_IMAGE=stand-in-base"]
_BUILD_COMMANDS = {
    SERVER_IMAGE: [*_BUILD, f"--file={_SERVER_DOCKERFILE}"],
    AGENT_IMAGE: [*_BUILD, f"--file={_JOB_DOCKERFILE}", "--build-arg=EXTRAS=agent"],
}


def image_store():
    """For a DockerEngine to start with. Compose then finds its builds in the engine's cache."""
    files = [_SERVER_DOCKERFILE, _JOB_DOCKERFILE, ROOT / "pyproject.toml"]
    files += sorted((HERE / "stand_ins").glob("*"))
    systems = {"debian": downloads.debian(servers=True), "python": downloads.debian(servers=False)}
    inputs = [systems, wheels(), [file.read_text() for file in files]]
    layers = cached("server-layers", inputs, partial(_build_layers, systems))
    return cached("server-image", [layers, job_image.source()], partial(_build, layers))


def wheels():
    return downloads.wheels("server", "agent")


def archive():
    """The `POD_IMAGES`, for containerd. `NEXT_IMAGE` is the server with one migration more."""
    store = image_store()
    return cached("server-archive", store, partial(_save, store)) / "images.tar"


def write_next_release(folder):
    """Makes a build context for the server's image with one migration more."""
    head = ScriptDirectory(str(ROOT / "migrations/gardu_migrations")).get_current_head()
    migration = f"revision, down_revision = {NEXT_REVISION!r}, {head!r}\ndef upgrade(): pass\n"
    versions = "/opt/gardu/lib/python3.11/site-packages/gardu_migrations/versions/"
    folder.mkdir()
    (folder / "next.py").write_text(migration)
    (folder / "Dockerfile").write_text(f"FROM {SERVER_IMAGE}\nCOPY next.py {versions}")
    return folder


def _save(store, folder):
    with Testbed() as testbed:
        engine = DockerEngine(testbed, store)
        engine.docker("build", "--tag", NEXT_IMAGE, write_next_release(testbed.folder / "next"))
        sandbox = 'FROM stand-in-base\nCMD ["sleep", "infinity"]'
        engine.docker("build", "--tag", SANDBOX_IMAGE, "-", input=sandbox)
        engine.docker("save", "--output", folder / "images.tar", *POD_IMAGES)


def _build_layers(systems, folder):
    with Testbed() as testbed:
        engine = DockerEngine(testbed)
        downloads.serve_wheels(testbed, wheels())
        for name, system in systems.items():
            engine.docker("import", system, f"stand-in-{name}")
        host = f"{ADDRESS}:{downloads.WHEELS_PORT}"
        build = ["build", HERE / "stand_ins", f"--build-arg=WHEELS_HOST={host}"]
        for image in STAND_INS.values():
            engine.docker(*build, "--target", image, "--tag", image)
        for command in _BUILD_COMMANDS.values():
            engine.docker(*command, "--target=dependencies")
        engine.copy_images_to(folder)


def _build(layers, folder):
    with Testbed() as testbed:
        engine = DockerEngine(testbed, layers)
        downloads.serve_wheels(testbed, wheels())
        for image, command in _BUILD_COMMANDS.items():
            engine.docker(*command, f"--tag={image}")
        engine.copy_images_to(folder)
