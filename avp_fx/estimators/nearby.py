"""A node's mean at beliefs that are close to those of the first pass.

One direction of the noise moves each of a large layer's entries by less than half precision resolves. So a
rounded product takes the changes δ alone:  (a + δa)(b + δb) = a b + (δa b + a δb) + δa δb.
"""

from collections.abc import Mapping
from dataclasses import replace

from avp_fx.core.precision import coarsely
from avp_fx.estimators.belief import Belief
from avp_fx.estimators.linearization import Linearization
from avp_fx.estimators.run import Run


def nearby(run: Run, n: int, beliefs: Mapping[int, Belief]) -> Linearization:
    """`run.linearized(n, beliefs)`, of which only the mean and the noise may be read."""
    node = run.design.graph.nodes[n]
    if not run.linear[n].rounded:
        return run.linearized(n, beliefs)
    first = run.linearized(n, {x: run.beliefs[x].without_parts() for x in node.operands})
    changes = {x: replace(beliefs[x], mean=beliefs[x].mean - run.beliefs[x].mean) for x in node.operands}
    mean = first.mean + coarsely(first.push, *(changes[x].mean for x in node.operands))
    return replace(first, mean=mean if node.kind == "linear" else mean + run.linearized(n, changes).mean)
