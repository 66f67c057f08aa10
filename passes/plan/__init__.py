"""Chooses the estimators, and explains the choice."""
