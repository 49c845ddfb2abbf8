"""Determines which stored runs are still valid."""
