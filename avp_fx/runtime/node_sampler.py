"""Samples the nodes of a simplified graph, whose numbers are those of the propagation's beliefs."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, fx

from avp_fx.core.layout import Map
from avp_fx.passes.editing import copied, is_random
from avp_fx.passes.lower import kernels


class NodeSampler:
    def __init__(self, simplified: fx.GraphModule) -> None:
        self._module = copied(simplified)
        graph = self._module.graph
        self._twins = dict(zip(simplified.graph.nodes, graph.nodes, strict=True))
        kernels.use_channels_last(graph, [])
        kernels.free_layouts(graph)
        self._fixed = [node for node in graph.nodes if node.op != "output" and not is_random(node)]
        self._read = {x for x in self._fixed if any(is_random(y) or y.op == "output" for y in x.users)}

    def samples(
        self, nodes: Sequence[fx.Node], inputs: Sequence[Tensor], count: int, reduce: Map = lambda x: x
    ) -> Iterator[list[Tensor]]:
        """`reduce` of each node, in one run after another. What no noise reaches runs only once."""
        twins, known = [self._twins[node] for node in nodes], dict[fx.Node, Any]()
        for _ in range(count):
            recorder = _Recorder(
                self._module, dict.fromkeys(self._read, lambda x: x) | dict.fromkeys(twins, reduce)
            )
            recorder.run(*inputs, initial_env=dict(known))
            known = known or {node: recorder.seen.get(node) for node in self._fixed}
            yield [recorder.seen[node] for node in twins]


class _Recorder(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, wanted: dict[fx.Node, Map]) -> None:
        super().__init__(module)
        self._wanted, self.seen = wanted, dict[fx.Node, Any]()
        self.extra_traceback = False

    def run_node(self, n: fx.Node) -> Any:
        result = super().run_node(n)
        if n in self._wanted:
            self.seen[n] = self._wanted[n](result)
        return result
