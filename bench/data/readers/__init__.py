"""Parsers for dialogue and graph file formats."""
