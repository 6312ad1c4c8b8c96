"""Keeps a folder and a volume in step. See docs/internals/storage.md."""
