"""Provenance and learning curves."""
