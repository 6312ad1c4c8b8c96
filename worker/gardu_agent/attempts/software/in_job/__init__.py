"""The agent copies these files into a job, whose own Python runs them.

That may be as old as 3.7, and has nothing of Gardu.
"""
