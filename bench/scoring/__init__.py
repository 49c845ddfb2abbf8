"""Computes per-dialogue scores from predictions, and statistical tests on those scores."""
