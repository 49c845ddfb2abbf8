"""Build and render tables."""
