"""Runs inside a job, as one of its processes, so it can do all that the job can and no more.

It may import only the standard library and asyncssh. See `runtimes/agent_python.py`.
"""
