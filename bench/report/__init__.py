"""Build tables and the HTML report from stored runs. Requires neither the datasets nor torch."""
