"""As much of `pdsh` as DeepSpeed's launcher needs. Any other use is left to the image's."""

import getopt
import re
import sys
from typing import NoReturn

from gardu_agent.access.in_job import caller
from gardu_agent.access.in_job.caller import ToolError
from gardu_agent.access.in_job.gang import Gang
from gardu_agent.access.in_job.tasks import Task, Tasks

_USAGE = "write pdsh [-S] [-N] [-f COUNT] [-R ssh] -w HOST,HOST COMMAND"


def main() -> None:
    folder, *arguments = sys.argv[1:]
    caller.run("pdsh", _run(Gang.read(folder), arguments), failure_code=1)


async def _run(gang: Gang, arguments: list[str]) -> int:
    try:
        given, words = getopt.getopt(arguments, "SNf:R:w:")
    except getopt.GetoptError as error:
        _leave(arguments, f"{error}; {_USAGE}")
    options = dict(given)
    hosts = [host for name, value in given if name == "-w" for host in value.split(",")]
    if not (hosts and words):
        _leave(arguments, _USAGE)
    if words[0].startswith("pkill ") and "deepspeed.launcher" in words[-1]:
        # It would match other jobs' launchers too, where jobs see each other's processes. The
        # pdsh that started this job's has passed the signal on to them.
        return 0
    tasks = []
    for number, host in enumerate(hosts):
        rank = gang.rank_of(host)
        if rank is None:
            _leave(arguments, f"{host} is not in $GARDU_HOSTFILE")
        script = 'cd "$GARDU_WORK_DIR"; ' + _filled(" ".join(words), number, host)
        tasks.append(Task(rank, script, "" if "-N" in options else f"{host}: "))
    # Where its status counts, the others would wait for the failed one, on the meter.
    code = await Tasks(gang, tasks).run(sends_input=False, stops_at_failure="-S" in options)
    return code if "-S" in options else 0


def _leave(arguments: list[str], cause: str) -> NoReturn:
    caller.leave_to_the_images("pdsh", arguments)
    raise ToolError(cause)


def _filled(command: str, number: int, host: str) -> str:
    values = {"%n": str(number), "%h": host, "%%": "%"}
    return re.sub("%[nh%]", lambda found: values[found[0]], command)
