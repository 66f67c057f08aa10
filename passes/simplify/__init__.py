"""Exact rewrites: each keeps the output's distribution, and makes it easier to propagate."""
