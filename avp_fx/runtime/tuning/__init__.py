"""Fits cheaper plans to samples of the model, and keeps the best."""
