"""The passes, in the order in which they run. At debug level, the logger prints the graph after each."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import dropwhile
from typing import Any

from torch import fx

from avp_fx.core import precision, private
from avp_fx.core.options import Options
from avp_fx.core.progress import stage
from avp_fx.estimators.heuristics import LEAST_WORK_FOR_BFLOAT16
from avp_fx.passes.analysis.binding import bind_rules
from avp_fx.passes.analysis.cost import Work, forward_work
from avp_fx.passes.analysis.dependence import Dependence
from avp_fx.passes.analysis.memory import require_memory
from avp_fx.passes.analysis.noise_graph import noise_graph
from avp_fx.passes.capture.export import Captured
from avp_fx.passes.editing import is_random, random_nodes, share_repeats, tidy, value
from avp_fx.passes.lower.fold import fold_constants
from avp_fx.passes.lower.narrow import narrow
from avp_fx.passes.lower.prefix import Prefix, fixed_part
from avp_fx.passes.lower.rewrite import Propagation, rewrite
from avp_fx.passes.lower.stack import stack_products
from avp_fx.passes.plan.explain import exactness
from avp_fx.passes.plan.planner import Decision, plan
from avp_fx.passes.plan.tuned import tuned
from avp_fx.passes.precisions import half_types
from avp_fx.passes.simplify import dropout, layers, maxima, patterns, quadratic_forms, softmaxes
from avp_fx.passes.simplify.decompose import decompose
from avp_fx.passes.simplify.endings import Ending, find_endings
from avp_fx.passes.simplify.fuse import fuse
from avp_fx.passes.simplify.promote import promote
from avp_fx.passes.simplify.prune import prune
from avp_fx.results.tuning import Tuning

log = logging.getLogger("avp_fx.passes")


@dataclass
class Compilation:
    """One capture on its way. Each pass reads what the earlier ones left, and may change `module`."""

    captured: Captured
    module: fx.GraphModule
    options: Options
    frozen: bool
    """Whether the weights never change, so that what derives from them can be worked out now."""
    bfloat16: bool = True
    """Whether approximate columns may be rounded; after `narrow`, whether they are."""
    tuning: Tuning | None = None
    forward: Work = field(init=False)
    dtypes: list[Any] = field(init=False)
    endings: list[Ending | None] = field(init=False)
    simplified: fx.GraphModule = field(init=False)
    """The graph that the analysis saw, which still draws noise."""
    facts: Dependence = field(init=False)
    prefix: Prefix = field(init=False)
    untuned: Decision = field(init=False)
    decision: Decision = field(init=False)
    propagation: Propagation = field(init=False)
    traced: fx.GraphModule = field(init=False)
    """The rewritten graph, before any pass that depends on how it will be run."""
    results: Any = field(init=False)
    """The pytree spec that turns its tensors into one result for each output."""

    @property
    def device(self) -> Any:
        return value(self.facts.nodes[0]).device

    @property
    def is_exact(self) -> bool:
        exact = exactness(self.decision.design)
        return all(exact[n] for n in self.facts.outputs)


Pass = Callable[[Compilation], None]


def _on_graph(function: Callable[..., None], **settings: Any) -> Pass:
    return lambda state: function(state.module.graph, **settings)


def _on_nodes(*rewrites: Callable[[fx.Node], None], method: str | None = None) -> Pass:
    """Each rewrite in turn, on every random node; under one `method` alone, if that is given."""

    def run(state: Compilation) -> None:
        for rewrite_node in rewrites if method in (None, state.options.method) else ():
            for node in random_nodes(state.module.graph):
                if node.users:
                    rewrite_node(node)
            tidy(state.module.graph)

    return run


def _count_forward(state: Compilation) -> None:
    state.forward = forward_work(state.module.graph, len(state.captured.slots))


def _detach_endings(state: Compilation) -> None:
    state.dtypes = [example.dtype for example in value(state.module.graph.output_node().args[0])]
    state.endings = find_endings(state.module.graph, detach=state.options.method == "moments")


def _analyse(state: Compilation) -> None:
    results: Any = state.module.graph.output_node().args[0]
    bound = bind_rules(state.module.graph, state.options.method)
    state.facts = Dependence(bound, list(filter(is_random, results)))
    # Before the plan, which may fix a size that the prefix must still define.
    state.simplified, state.prefix = state.module, fixed_part(state.module)


def _plan(state: Compilation) -> None:
    fixed = forward_work(state.module.graph, len(state.captured.slots), fixed_only=True)
    state.untuned = plan(noise_graph(state.facts, state.forward, fixed), state.options)


def _apply_tuning(state: Compilation) -> None:
    state.decision = state.untuned
    if state.tuning is not None:
        state.decision = tuned(state.facts, state.untuned, state.tuning, state.captured.constants)


def _rewrite(state: Compilation) -> None:
    design = state.decision.design
    state.propagation = Propagation(state.prefix, state.facts, design, state.endings, state.dtypes)
    state.traced, state.results = rewrite(state.propagation)
    state.module = state.traced


def _narrow(state: Compilation) -> None:
    design = state.decision.design
    large = sum(node.push_work for node in design.graph.nodes) > LEAST_WORK_FOR_BFLOAT16
    rough = design.matches_moments and state.options.cov != "full" and not state.is_exact
    allowed = state.bfloat16 and precision.suits_bfloat16(state.device, half_types(state.facts.nodes))
    state.bfloat16 = allowed and large and rough
    state.module = narrow(state.traced, state.bfloat16, allowed)


def _fold(state: Compilation) -> None:
    # Folding builds constants such as an identity matrix, whose size no batch changes.
    require = partial(require_memory, device=state.device, options=state.options)
    fold_constants(state.module, state.captured.weights() if state.frozen else (), require)


_MOVE_DROPOUT: list[tuple[str, Pass]] = [
    ("sink dropout", _on_nodes(partial(dropout.sink, through_curves=True), method="moments")),
    ("sink dropout", _on_nodes(partial(dropout.sink, through_curves=False), method="taylor")),
    ("pool before scaling", _on_nodes(layers.pool_before_scaling, method="moments")),
    ("pool exactly", _on_nodes(layers.pool_before_relu, layers.pool_dropped, method="moments")),
    ("fuse", _on_graph(fuse)),
]
_QUADRATIC_FORMS = quadratic_forms.sums_of_products, quadratic_forms.products_of_unit_vectors
PASSES: list[tuple[str, Pass]] = [
    ("count the forward pass", _count_forward),
    ("detach endings", _detach_endings),
    ("promote", _on_graph(promote)),
    ("skip copies", _on_nodes(patterns.skip_identity)),
    ("share repeats", _on_graph(share_repeats, among=is_random)),
    ("prune", _on_graph(prune)),
    ("recognise idioms", _on_nodes(patterns.one_pick_per_row, patterns.draw_in_place, patterns.rms_norms)),
    ("match labels to rows", _on_nodes(patterns.flattened_labels)),
    ("recognise softmaxes", _on_nodes(*softmaxes.REWRITES, method="moments")),
    ("recognise unit vectors", _on_nodes(quadratic_forms.open_norms, quadratic_forms.unit_vectors)),
    ("decompose", _on_graph(decompose, keep={*layers.MAXIMA, layers.BATCH_NORM})),
    ("skip copies", _on_nodes(patterns.skip_identity)),
    ("rearrange", _on_nodes(patterns.random_biases, layers.fold_batch_norm, layers.convolve_fixed_apart)),
    ("decompose", _on_graph(decompose, keep=layers.MAXIMA)),
    ("spell squares alike", _on_nodes(quadratic_forms.squares)),
    ("unpool by chance", _on_nodes(layers.unpool_by_chance)),
    ("decompose", _on_graph(decompose, keep=layers.MAXIMA)),
    # The second round sees the chains that the first has fused, and fuses what that frees.
    *_MOVE_DROPOUT * 2,
    ("maxima", _on_nodes(*maxima.FOR_MOMENTS, method="moments")),
    ("maxima", _on_nodes(*maxima.FOR_TAYLOR, method="taylor")),
    ("decompose", _on_graph(decompose)),
    ("fuse", _on_graph(fuse)),
    ("recognise quadratic forms", _on_nodes(*_QUADRATIC_FORMS, method="moments")),
    ("recognise ratios", _on_nodes(softmaxes.ratios_of_sums, method="moments")),
    ("analyse", _analyse),
    ("plan", _plan),
    ("apply the tuning", _apply_tuning),
    ("rewrite", _rewrite),
    ("narrow", _narrow),
    ("stack", lambda state: stack_products(state.module.graph, len(state.captured.slots))),
    ("fold", _fold),
]


def run_passes(state: Compilation, start: str | None = None) -> Compilation:
    for name, run in dropwhile(lambda named: start not in (None, named[0]), PASSES):
        with stage(f"in the pass {name!r}"), private.no_autocast():
            run(state)
        log.debug("After %s:\n%s", name, state.module.graph)
    return state
