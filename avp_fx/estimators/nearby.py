"""A node's mean at beliefs that are close to those of the first pass.

The distance from the first pass needs far fewer digits than the mean does. Besides, one direction of the
noise moves each of a large layer's entries by less than half precision resolves. So a layer, and any rounded
product, takes the changes δ alone:  (a + δa)(b + δb) = a b + (δa b + a δb) + δa δb.
"""

from collections.abc import Mapping
from dataclasses import replace

from avp_fx.core.precision import coarsely
from avp_fx.estimators.belief import Belief
from avp_fx.estimators.linearization import Linearization
from avp_fx.estimators.run import Run


def nearby(run: Run, n: int, beliefs: Mapping[int, Belief]) -> Linearization:
    """`run.linearized(n, beliefs)`, of which only the mean and the noise may be read."""
    node, first = run.design.graph.nodes[n], run.linear[n]
    is_linear = node.kind == "linear"
    if not (first.rounded or (is_linear and node.is_product)):
        return run.linearized(n, beliefs)
    if not is_linear:  # whose mean had a part from its operands' covariance
        first = run.linearized(n, {x: run.beliefs[x].without_parts() for x in node.operands})
    changes = {x: replace(beliefs[x], mean=beliefs[x].mean - run.beliefs[x].mean) for x in node.operands}
    mean = first.mean + coarsely(first.push, *(changes[x].mean for x in node.operands))
    return replace(first, mean=mean if is_linear else mean + run.linearized(n, changes).mean)
