"""Builds datasets and queries from a user's files."""
