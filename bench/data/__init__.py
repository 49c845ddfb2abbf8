"""Reads dataset files into dialogues, and builds examples from the dialogues."""
