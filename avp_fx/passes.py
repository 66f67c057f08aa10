"""Stands in for the link `passes` in a clone that has no symbolic links. The link, or a folder, comes first."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "passes")]
