"""The passes, in order: capture → sites → simplify → dependence → plan → rewrite."""
