"""deploy/job.Dockerfile, built from the working tree with Debian in place of NVIDIA's image."""

from functools import partial

from tests.support.processes import ROOT
from tests.testbeds import downloads
from tests.testbeds.cache import cached
from tests.testbeds.docker_engine import DockerEngine
from tests.testbeds.testbed import Testbed

BASE_IMAGE = "localhost/gardu-base:test"
JOB_IMAGE = "localhost/gardu-job:test"
VARIABLES = {"TEST_BASE_IMAGE": BASE_IMAGE, "TEST_JOB_IMAGE": JOB_IMAGE}
_DOCKERFILE = ROOT / "deploy/job.Dockerfile"
# Compiling all of torch takes longer than its tests do. Importing it compiles what they use.
_NO_BYTECODE = "ENV PIP_COMPILE=0"
_IMPORTS = "import gardu.train, torch.distributed.run"


def image_store():
    """For a DockerEngine to start with. A change to the source rebuilds only the last layer."""
    debian, wheels = downloads.debian(servers=False), downloads.wheels("train", "agent")
    inputs = debian, wheels, [file.read_text() for file in (_DOCKERFILE, ROOT / "pyproject.toml")]
    layers = cached("job-layers", inputs, partial(_build_dependencies, debian, wheels))
    return cached("job-image", [inputs, _IMPORTS, source()], partial(_build, wheels, layers))


def source():
    """What .dockerignore lets through, or a little more."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    tops = [ROOT / line[1:] for line in lines if line.startswith("!")]
    files = sorted(file for top in tops for file in (top, *top.rglob("*")) if file.is_file())
    return [(f.relative_to(ROOT), f.read_bytes()) for f in files if "__pycache__" not in f.parts]


def _build_dependencies(debian, wheels, folder):
    with Testbed() as testbed:
        engine = DockerEngine(testbed)
        settings = ["ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin", _NO_BYTECODE, 'CMD ["bash"]']
        engine.docker("import", *(f"--change={line}" for line in settings), debian, BASE_IMAGE)
        _run_dockerfile(engine, wheels, "--target=dependencies")
        engine.copy_images_to(folder)


def _build(wheels, layers, folder):
    with Testbed() as testbed:
        engine = DockerEngine(testbed, layers)
        _run_dockerfile(engine, wheels, "--tag=as-shipped")
        compiled = f"FROM as-shipped\nRUN python -c '{_IMPORTS}'"
        engine.docker("build", "--network=none", f"--tag={JOB_IMAGE}", "-", input=compiled)
        engine.copy_images_to(folder)


def _run_dockerfile(engine, wheels, option):
    downloads.serve_wheels(engine.testbed, wheels)
    arguments = [f"BASE_IMAGE={BASE_IMAGE}", "PIP_NO_INDEX=1", "EXTRAS=agent train"]
    arguments.append(f"PIP_FIND_LINKS=http://127.0.0.1:{downloads.WHEELS_PORT}/")
    options = [option, *(f"--build-arg={argument}" for argument in arguments)]
    engine.docker("build", "--network=host", "--file", _DOCKERFILE, *options, ROOT)
