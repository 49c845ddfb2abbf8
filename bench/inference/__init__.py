"""Queries a trained model and validates its outputs."""
