"""The Celery worker, its providers, and the embedded platform that runs everything at once."""
