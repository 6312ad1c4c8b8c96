"""Stand-ins for the python, postgres and redis images, so that no registry is needed."""

import shutil
import tempfile
from pathlib import Path

from tests.beds import downloads
from tests.beds.commands import HERE


def build(engine):
    """Returns the variables that make docker-compose.yml use them."""
    engine.docker("import", downloads.debian(databases=True), "stand-in-debian")
    with tempfile.TemporaryDirectory() as context:
        shutil.copytree(HERE / "stand_ins", context, dirs_exist_ok=True)
        shutil.copytree(downloads.wheels("server", "agent"), Path(context, "wheels"))
        images = {
            f"{name.upper()}_IMAGE": f"stand-in-{name}" for name in ("base", "postgres", "redis")
        }
        for image in images.values():
            engine.docker("build", "--target", image, "--tag", image, context)
    return images
