"""Target-guided conversations with a simulated user."""
