"""The on-disk formats of runs."""
