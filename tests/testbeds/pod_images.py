"""Brings the images that Docker built to the containerd of a Kubernetes node."""

from functools import partial

from tests.testbeds import containerd, job_image
from tests.testbeds.bed import Bed
from tests.testbeds.cache import cached
from tests.testbeds.engine import Engine

SANDBOX_IMAGE = "localhost/gardu-sandbox:test"
_NAMES = [SANDBOX_IMAGE, job_image.BASE_IMAGE, job_image.JOB_IMAGE]
_CTR_IMAGES = ["ctr", "--namespace=k8s.io", "images"]


def prepare(bed):
    """Before containerd starts: gives it the large layers, unpacked. Returns what to load."""
    images = job_image.kept_images()
    archive = cached("job-archive", images, partial(_save, images)) / "images.tar"
    unpacked = cached("job-snapshots", job_image.dependencies(), partial(_unpack, archive))
    containerd.copy_store(unpacked, bed.folder)
    return archive


def load(bed, archive):
    bed.run(*_CTR_IMAGES, "import", archive)
    # containerd shows an image to the kubelet a moment after it has it.
    for name in _NAMES:
        shown = f'name=="{name}",labels."io.cri-containerd.image"==managed'
        bed.until(*_CTR_IMAGES, "list", "--quiet", shown, prints=name)


def _save(images, folder):
    with Bed() as bed:
        engine = Engine(bed, images)
        recipe = f'FROM {job_image.BASE_IMAGE}\nCMD ["sleep", "infinity"]'
        engine.docker("build", "--tag", SANDBOX_IMAGE, "-", input=recipe)
        engine.docker("save", "--output", folder / "images.tar", *_NAMES)


def _unpack(archive, folder):
    with Bed() as bed:
        containerd.start(bed)
        bed.run(*_CTR_IMAGES, "import", archive)
        # Under another name, so that no pod can get an older source.
        bed.run(*_CTR_IMAGES, "tag", job_image.JOB_IMAGE, "localhost/gardu-layers:test")
        bed.run(*_CTR_IMAGES, "remove", "--sync", *_NAMES)
        containerd.copy_store(bed.folder, folder)
