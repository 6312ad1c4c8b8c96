"""Docker with Compose, the server's image, and stand-ins for the official ones."""

from tests.testbeds import images
from tests.testbeds.engine import Engine


def start(bed):
    Engine(bed, images.kept_images()).add_compose()
