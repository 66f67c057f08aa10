"""Stands in for the link `passes` where a clone has no symbolic links. A link or a folder comes first."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "passes")]
