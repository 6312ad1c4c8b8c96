"""Docker with the job's image, and Podman with its base."""

from tests.testbeds import job_image, podman
from tests.testbeds.engine import Engine


def start(bed):
    Engine(bed, job_image.kept_images())
    podman.configure(bed)
    bed.run("sh", "-c", f"docker save {job_image.BASE_IMAGE} | podman load")
    bed.variables |= job_image.VARIABLES
