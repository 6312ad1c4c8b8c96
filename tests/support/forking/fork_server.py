"""`fork_server.py FD CODE` runs CODE, which imports, and then forks for each connection to FD.

A fork becomes the `python` command that `forked_process.py` asks for. Python's own fork server
serves only the process that started it, and the ranks of a job are started by torchrun.
"""

import atexit
import gc
import io
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress

import psutil


def serve(listener):
    """Returns in each fork, with its connection. The server exits when its input closes."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            return connection
        connection.close()
        os.waitpid(-1, os.WNOHANG)
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    os._exit(0)


def kill_when_closed(pid, connection):
    with suppress(OSError):
        connection.recv(1)
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        process.suspend()  # Its end ends this process, so it is killed last.
        for doomed in [*process.children(recursive=True), process]:
            with suppress(psutil.NoSuchProcess):
                doomed.kill()


def watch(pid, connection):
    """Reports the exit code. If whoever asked dies first, the process and its children die too."""
    threading.Thread(target=kill_when_closed, args=(pid, connection)).start()
    with suppress(OSError):
        connection.sendall(b"%d\n" % pid)
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        connection.sendall(b"%d\n" % exit_code)
    os._exit(0)


def take_streams(descriptors):
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    is_unbuffered = bool(os.environ.get("PYTHONUNBUFFERED"))
    sys.stdin = io.TextIOWrapper(io.BufferedReader(io.FileIO(0, closefd=False)))
    for number, name in ((1, "stdout"), (2, "stderr")):
        file = io.FileIO(number, "w", closefd=False)
        stream = io.TextIOWrapper(
            file if is_unbuffered else io.BufferedWriter(file),
            line_buffering=name == "stderr",
            write_through=is_unbuffered,
        )
        setattr(sys, name, stream)


def forget_the_server():
    tempfile.tempdir = None
    # Tests that a shell has started in the background pass on that they ignore Ctrl-C.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Or ranks would agree on their random weights without being made to.
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def run(arguments):
    """As `python [-u] [-P] (-m MODULE | SCRIPT) ARGUMENTS` does."""
    flags = []
    while arguments[0] in ("-u", "-P", "-m"):
        flags.append(arguments.pop(0))
    sys.path[:0] = filter(None, os.environ.get("PYTHONPATH", "").split(":"))
    if hook := os.environ.get("TEST_FORK_HOOK"):  # In place of a `sitecustomize`.
        runpy.run_path(hook)
    if "-P" not in flags:
        sys.path.insert(0, os.path.abspath("" if "-m" in flags else os.path.dirname(arguments[0])))
    sys.argv = arguments
    if "-m" in flags:
        runpy.run_module(arguments[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(arguments[0], run_name="__main__")


def skip_teardown(exit_codes):
    """Freeing torch's modules would copy every page that the forks share."""
    if exit_codes and "torch" in sys.modules:
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(exit_codes[0])


def main(descriptor, code):
    exit_codes = []
    atexit.register(skip_teardown, exit_codes)  # The first to be registered runs last.
    gc.disable()
    exec(code, {})
    gc.freeze()  # A collection would copy every page that the forks share.
    gc.enable()
    connection = serve(socket.socket(fileno=int(descriptor)))
    _, streams, _, _ = socket.recv_fds(connection, 1, 3)
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    if pid := os.fork():
        for stream in streams:
            os.close(stream)
        watch(pid, connection)
    connection.close()
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    take_streams(streams)
    forget_the_server()
    try:
        run(request["arguments"])
    except SystemExit as stop:
        if isinstance(stop.code, int):
            exit_codes.append(stop.code)
        raise
    exit_codes.append(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
