"""Parses and locates source modules, and imports snapshots of them."""
