"""For `keep_on_failure`: a shell around the command, which outlives the command's failure.

To its runtime and its supervisor the command has then not ended, so all of the job stays in place.
"""

import asyncio
import time
from dataclasses import replace

from gardu.protocol.agent import Failure
from gardu_agent.attempts import ending
from gardu_agent.context import AttemptContext
from gardu_agent.storage.file_tree import read_from
from gardu_agent.supervisor.process_tree import KEEPER_NAME
from gardu_agent.workloads.base import Workload

_EXIT_CODE_FILE = ".gardu-exit-code"  # In TMPDIR.
_POLL_SECONDS = 0.5
_LAST_OUTPUT_SECONDS = 1  # For the command's last lines to reach the log.
# It passes no signal on, since the supervisor signals its children. Its own remarks are dropped.
_KEEPER = """exec 2>/dev/null
trap '_gardu_stopping=1' TERM
_gardu_file=$1 _gardu_seconds=$2 _gardu_form=$3
shift 3
if [ "$_gardu_form" = line ]; then
  set -- "$(command -v bash || command -pv bash || echo /bin/sh)" -c "$1" command
fi
(exec "$@" 2>&1)
code=$?
if [ $code != 0 ] && [ -z "${_gardu_stopping-}" ] && echo $code >"$_gardu_file"; then
  command -p sleep "$_gardu_seconds"
fi
exit $code
"""


def around(context: AttemptContext, command: str | list[str]) -> list[str]:
    file = context.mounts["/tmp"].target / _EXIT_CODE_FILE
    form, words = ("line", [command]) if isinstance(command, str) else ("argv", command)
    seconds = str(context.assignment.keep_seconds)
    return ["/bin/sh", "-c", _KEEPER, KEEPER_NAME, str(file), seconds, form, *words]


async def await_failure(context: AttemptContext, workload: Workload) -> Failure | None:
    """Until the command has failed, or has passed a limit that would have stopped it."""
    while not (_exit_code(context) or context.supervisor.status().passed_limit):
        await asyncio.sleep(_POLL_SECONDS)
    await asyncio.sleep(_LAST_OUTPUT_SECONDS)
    status = context.supervisor.status()
    as_if_ended = replace(status, ended_ns=time.monotonic_ns(), exit_code=_exit_code(context))
    return ending.diagnose(context, workload, as_if_ended, was_watched=True)


def _exit_code(context: AttemptContext) -> int | None:
    text = read_from(context.workspace.tmp / _EXIT_CODE_FILE, 0, 4).strip()
    return int(text) if text.isdigit() else None
