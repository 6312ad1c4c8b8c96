"""A notebook job's whole program. It is sent as text, so that it runs in any image with Python."""

import os
import shutil
import sys
import time
from typing import Any


def main(socket_name: str, idle_seconds: int) -> None:
    import jupyterlab
    from jupyterlab.labapp import LabApp
    from tornado.ioloop import PeriodicCallback

    # Work is done among the outputs, so that it is delivered however the notebook ends.
    folder = os.environ["GARDU_OUTPUT_DIR"]
    shutil.copytree(".", folder, symlinks=True, dirs_exist_ok=True)
    os.chdir(folder)
    os.environ.setdefault("SHELL", shutil.which("bash") or "/bin/sh")
    # A job's packages are a layer over the Python that may hold JupyterLab and its extensions.
    prefix = jupyterlab.__file__.rpartition("/lib/")[0]
    os.environ.setdefault("JUPYTER_PATH", f"{prefix}/share/jupyter")
    os.environ.setdefault("JUPYTER_CONFIG_PATH", f"{prefix}/etc/jupyter")
    place = os.path.join(os.environ["TMPDIR"], socket_name)
    options = {"sock": place, "root_dir": folder, "allow_root": True, "open_browser": False}
    arguments = [f"--ServerApp.{name}={value}" for name, value in options.items()]
    # Left to itself it starts a login shell, whose /etc/profile would replace the job's PATH.
    arguments.append(f"--ServerApp.terminado_settings=shell_command={os.environ['SHELL']}")
    server = LabApp.initialize_server(arguments)
    used_at = [time.time()]
    server.contents_manager.register_post_save_hook(lambda **_: used_at.append(time.time()))

    def stop_if_idle() -> None:
        used_at[:] = [max(used_at + _moments_of_use(server))]
        if time.time() - used_at[0] >= idle_seconds:
            print(f"[gardu] The notebook has been idle for {idle_seconds} s, so it stops.")
            watch.stop()
            server.stop()

    watch = PeriodicCallback(stop_if_idle, 1000)
    watch.start()
    server.start()


def _moments_of_use(server: Any) -> list[float]:
    """Jupyter's own idle timer counts an open tab's polling, which would bill a whole night."""
    moments, kernels = [], server.kernel_manager
    for kernel in map(kernels.get_kernel, kernels.list_kernel_ids()):
        is_busy = getattr(kernel, "execution_state", None) == "busy"
        used = getattr(kernel, "last_activity", None)
        moments.append(time.time() if is_busy or used is None else used.timestamp())
    terminals = server.web_app.settings.get("terminal_manager")
    for terminal in terminals.terminals.values() if terminals else ():
        try:
            is_busy = os.tcgetpgrp(terminal.ptyproc.fd) != terminal.ptyproc.pid
        except OSError:
            continue
        moments.append(time.time() if is_busy else terminal.last_activity.timestamp())
    return moments


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
