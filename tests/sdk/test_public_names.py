"""What programs that use the SDK import."""

import ast
import subprocess
import sys
from pathlib import Path

from gardu import models


def test_type_checkers_see_every_model_as_public():
    imports = ast.walk(ast.parse(Path(models.__file__).read_text()))
    exported = {n.name for n in imports if isinstance(n, ast.alias) and n.asname == n.name}
    assert exported == {name for name in vars(models) if not name.startswith("_")}


def test_the_training_helpers_need_none_of_the_clients_libraries():
    script = "import sys, gardu.train; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"babel", "httpx2", "pydantic", "typer"} & set(loaded) == set()
