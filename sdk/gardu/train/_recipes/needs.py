"""Names what a job's environment lacks, before anything imports it."""

from importlib.util import find_spec

from gardu.errors import InputError


def require_packages(*names: str) -> None:
    if missing := [name for name in names if find_spec(name) is None]:
        raise InputError(
            f"the job's environment lacks {', '.join(missing)}; use an image that has "
            "gardu[recipes], or ask the operator to install it on the nodes"
        )
