"""Facts about the random nodes: their rules, their dependence and their work."""
