"""The process that runs a job's command and outlives the agent, and the agent's client of it."""
