"""With `TEST_SIGNAL="KILL 5"`, rank 0 of a first attempt gets SIGKILL at its fifth report."""

import os
import signal
import sys
import threading


def _signal_at(name, reports):
    left = int(reports)

    def count(event, arguments):
        nonlocal left
        is_report = event == "open" and arguments[0] == os.environ["GARDU_PROGRESS_FILE"]
        if is_report and threading.current_thread() is threading.main_thread():
            left -= 1
            if left == 0:
                os.kill(os.getpid(), signal.Signals[f"SIG{name}"])

    sys.addaudithook(count)


_is_first = os.environ.get("RANK") == "0" and os.environ.get("GARDU_ATTEMPT", "1") == "1"
if _is_first and "TEST_SIGNAL" in os.environ:
    _signal_at(*os.environ["TEST_SIGNAL"].split())
