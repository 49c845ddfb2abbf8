"""Assigns topics to turns that have no annotation."""
