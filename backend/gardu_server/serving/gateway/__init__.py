"""OpenAI's API, in front of the replicas. A request never waits for the database."""
