"""One call: finding its capture, and running it."""
