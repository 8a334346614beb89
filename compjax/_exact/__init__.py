"""Exact answers from streamed passes, and `diagnose`."""
