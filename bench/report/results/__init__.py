"""Load stored runs into result groups."""
