"""On a job's `PYTHONPATH`, it has a fork server run the job's launcher, ranks or recipe.

On a shell's, it does so for `python -m gardu`.

This process stays in their place. It passes signals on, and ends as they end.
"""

import os
import signal
import sys
from contextlib import suppress


def _hand_over(arguments):
    from forked_process import ForkedProcess

    address = os.environ["TEST_FORK_SERVER"]
    process = ForkedProcess(address, arguments, [0, 1, 2], dict(os.environ))

    def pass_on(number, _):
        with suppress(ProcessLookupError):
            os.kill(process.pid, number)

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, pass_on)
    if (exit_code := process.wait()) < 0:
        if exit_code != -signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


_arguments = sys.orig_argv[1:]
_is_rank = "LOCAL_RANK" in os.environ and "-c" not in _arguments
_is_launcher = any(first.endswith(("/launch_in_job.py", "/torchrun")) for first in _arguments[:1])
_is_launcher |= "deepspeed.launcher.launch" in _arguments
_is_recipe = _arguments[-2:-1] == ["gardu.train._recipes"]
if _is_rank or _is_launcher or _is_recipe or _arguments[:2] == ["-m", "gardu"]:
    try:
        _hand_over(_arguments)
    except Exception as error:  # Python would only warn, and run the command itself.
        print(f"the fork server has failed: {error!r}", file=sys.stderr, flush=True)
        os._exit(1)
