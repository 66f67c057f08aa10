"""The entry points, one a file."""
