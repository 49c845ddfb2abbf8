"""The metrics that `--metrics` adds to stored runs: their selection, evaluation and storage."""
