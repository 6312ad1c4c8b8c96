import json

from tests.support.processes import ROOT, program
from tests.testbeds.cache import CACHE
from tests.testbeds.commands import run


def helm(action, values, *options, check=True):
    """With Gardu's chart, as the release `gardu`."""
    installer = "micromamba install -c conda-forge"
    found = program("helm", "kubernetes-helm", [CACHE / "helm/bin"], installer)
    command = [found, action, "gardu", ROOT / "deploy/helm/gardu", "--values=-", *options]
    return run(*command, input=json.dumps(values), check=check)
