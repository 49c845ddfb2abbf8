"""A reader for each published commonsense graph. `--graph` selects one by name."""
