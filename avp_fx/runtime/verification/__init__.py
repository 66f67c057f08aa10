"""Holds a new capture against a short run of the user's own model."""
