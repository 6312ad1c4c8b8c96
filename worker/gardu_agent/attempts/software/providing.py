"""Gives an attempt each layer of its software in turn."""

import asyncio
from pathlib import Path

from gardu.messages import Message
from gardu_agent.attempts.software import layers, versions
from gardu_agent.attempts.software.packages import Packages
from gardu_agent.attempts.software.setup_lines import Setup
from gardu_agent.context import AttemptContext
from gardu_agent.errors import AttemptError


async def provide(
    context: AttemptContext, *, has_engine: bool, lasting_folder: Path | None = None
) -> None:
    job, install_projects = context.assignment, ""
    if job.setup and not context.node.runtime.hides_gpus:
        raise AttemptError("setup_failed", Message("agent.setup_in_a_pod"))
    if job.requirements or job.python:
        packages = await asyncio.to_thread(Packages, context, has_engine=has_engine)
        # They depend on the code, as a `setup` does, and the lock's other packages do not.
        if projects := await packages.provide():
            install_projects = packages.install_projects_line(projects)
    elif context.image:
        context.software = await versions.of_image(context)
    if job.setup or install_projects:
        setup = await asyncio.to_thread(Setup, context, install_projects)
        await setup.provide()
    if lasting_folder:  # A compiled package suits only one version of Python.
        version = (versions.of_attempt(context).python or "").split(".")[:2]
        context.lasting_layer = lasting_folder / f"python{'.'.join(version)}"
    layers.add_own(context)
