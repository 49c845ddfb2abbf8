"""Executes jobs in worker processes."""
