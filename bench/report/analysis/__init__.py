"""Significance tests and slice analyses of stored results."""
