"""Prints the table in operators.md from the rule registry."""

from avp_fx.rules.registry import DECOMPOSITIONS, RULES

FAMILIES = {
    "Products and convolutions": ["product"],
    "Sums": ["affine"],
    "Pointwise": ["pointwise", "activations"],
    "Maxima": ["selecting", "ranked"],
    "Distances": ["quadratic"],
    "Averages over space": ["resampling"],
    "Normalisation": ["normalising"],
    "Attention and recurrence": ["attention", "recurrent"],
    "Indexing": ["indexing"],
    "Movement": ["movement"],
}


def table():
    lines = ["| family | ATen operators |", "|---|---|"]
    for family, modules in FAMILIES.items():
        names = {
            op.overloadpacket.__name__
            for op, rule in (*RULES.items(), *DECOMPOSITIONS.items())
            if getattr(op, "namespace", None) == "aten"
            and getattr(rule, "func", rule).__module__.removeprefix("avp_fx.rules.") in modules
        }
        lines.append(f"| {family} | {', '.join(f'`{name}`' for name in sorted(names) if name[0] != '_')} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
