"""The Python functions that `bench` exports."""
