"""On `PYTHONPATH`, it spares a process the third of its start and exit that collects garbage."""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
