"""Build and render tables for a paper."""
