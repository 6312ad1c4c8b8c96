"""In front of the replicas, for models and services. A request never waits for the database."""
