"""Uploaded code and collected outputs."""
