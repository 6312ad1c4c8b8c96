"""Pure functions from a snapshot to the scheduler's decisions. See docs/internals/scheduler.md.

A set of hosts, or of one host's GPUs, is an int with a bit for each. That is what makes a pass
over 10,000 GPUs quick. Times are seconds on any one clock, and infinity is "not known".
"""
