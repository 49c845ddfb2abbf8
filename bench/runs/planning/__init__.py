"""Expands a command into jobs."""
