"""`Moments`, and what is read from it."""
