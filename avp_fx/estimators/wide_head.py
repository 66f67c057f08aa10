"""Reads a sketched output that is a wide linear layer W h, without the layer's own columns.

The result keeps W and the columns U of h. A word's variance is |w U|², which takes a product with W for each
column. A transformer's vocabulary does with far fewer. An even share of its words shows which mixtures q of
the columns move the words most. Those few go through W whole. What is left, U′, has no leading direction, so

    v = Σ_q (w U q)² + c |w − w̄|²,

where c gives the surveyed words their true total of |w U′|². The noise does lean toward the likeliest
words, which are also the ones that are read. They get |w U|² itself.
"""

import math
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from avp_fx.core.correlation import Correlation, Estimate
from avp_fx.core.layout import stored_axes
from avp_fx.core.numerics import TINY, finite, root
from avp_fx.core.precision import coarsely
from avp_fx.estimators import heuristics
from avp_fx.estimators.graph import Node, NoiseGraph
from avp_fx.estimators.run import Run

# Columns go through the weight in so many turns, so that few are held at once.
_TURNS = 8
_POWER_STEPS = 2


class WideOutput(NamedTuple):
    layer: int
    after: tuple[int, ...]
    """The nodes from there to the output. They reshape or pick positions, or shift or scale entries."""
    is_surveyed: bool
    """Whether its variances come from a survey of the words."""

    @classmethod
    def find(cls, graph: NoiseGraph, output: int, may_survey: bool) -> "WideOutput | None":
        nodes, path = graph.nodes, [output]
        while _keeps_words(nodes[path[0]]):
            path[:0] = nodes[path[0]].operands
        layer = nodes[path[0]]
        if layer.kind != "linear" or layer.matrix_axis != -1 or layer.pooling.positions:
            return None
        words, inputs = layer.pooling.width, nodes[layer.operands[0]].pooling.width
        is_wide = inputs and words >= max(heuristics.NARROWEST_WIDE_HEAD, heuristics.LEAST_WIDENING * inputs)
        read_elsewhere = graph.users[output] or any(
            len(graph.users[n]) > 1 or n in graph.outputs for n in path[:-1]
        )
        if not is_wide or read_elsewhere or any(nodes[n].pooling.width != words for n in path):
            return None
        return cls(path[0], tuple(path[1:]), may_survey and layer.pooling.reads_stream)

    @property
    def nodes(self) -> tuple[int, ...]:
        return self.layer, *self.after

    def work(self, graph: NoiseGraph, columns: int) -> float:
        layer = graph.nodes[self.layer]
        if not self.is_surveyed:
            return layer.pushes(columns) + layer.passes(2, columns)
        words, directions = layer.pooling.width, _directions(columns)
        share = 1 / _stride(words) + heuristics.LIKELY_WORDS / words
        surveying = layer.pushes(columns * share) + layer.passes(12 * directions, columns * share)
        # The diagonal counts a product of its own here, which nothing reads.
        return layer.pushes(directions - 1) + layer.passes(2, directions) + surveying

    def read(self, run: Run) -> Estimate:
        nodes, output = run.design.graph.nodes, self.nodes[-1]
        stack, weight = run.beliefs[nodes[self.layer].operands[0]].columns(), run.linear[self.layer].matrix
        assert stack is not None and weight is not None
        hidden, logits, mean = stack[:, 0], run.beliefs[self.layer].mean, run.beliefs[output].mean[0]
        if self.layer in run.shifts:
            hidden = _toward_fitted(hidden, weight, run.beliefs[self.layer].var[0])
        var = _surveyed(hidden, weight, logits[0]) if self.is_surveyed else _squared_lengths(hidden, weight)
        var, gain = var[None], logits.new_ones(()).expand_as(logits)
        for n in self.after:
            linear = run.linear[n]
            var, gain = linear.spread(var), linear.push(gain)
            hidden = linear.push(hidden) if nodes[n].picks_positions else hidden
            hidden = hidden.reshape(hidden.shape[0], *var.shape[1:-1], hidden.shape[-1])
        # Where no step multiplies, it is still a broadcast one.
        sign = gain[0].sign() if stored_axes(gain) else None
        return (
            mean,
            var[0],
            Correlation(hidden, weight, sign, kind="head", independent=nodes[output].independent),
        )


def _keeps_words(node: Node) -> bool:
    return node.kind == "linear" and len(node.operands) == 1 and (node.keeps_entries or node.picks_positions)


def _directions(columns: int) -> int:
    return math.ceil(columns / heuristics.COLUMNS_FOR_A_DIRECTION)


def _stride(words: int) -> int:
    """Odd, as words may be laid out with an even period."""
    return max(heuristics.LEAST_WORD_STRIDE, words // heuristics.SURVEYED_WORDS) | 1


def _squared_lengths(hidden: Tensor, weight: Tensor) -> Tensor:
    def lengths(some: Tensor) -> Tensor:
        return coarsely(lambda columns: F.linear(columns, weight).square().sum(0), some)

    count = int(hidden.shape[0])
    step = max(2, math.ceil(count / _TURNS))
    return reduce(torch.add, (lengths(hidden[start : start + step]) for start in range(0, count, step)))


def _surveyed(hidden: Tensor, weight: Tensor, logits: Tensor) -> Tensor:
    stride = _stride(weight.shape[0])
    few = weight[::stride].contiguous()
    leading, left = _leading(hidden, coarsely(lambda columns: F.linear(columns, few), hidden))
    # A word with no weights has no variance, however far it is from the others.
    centre, lengths = few.mean(0), torch.linalg.vector_norm(weight, dim=1).square()
    sizes = lengths + (centre.square().sum() - 2 * F.linear(centre[None], weight)[0]).clamp_max(0)
    sizes = sizes.clamp_min(0)
    shares = sizes / sizes[::stride].sum().clamp_min(1e-18)
    var = _squared_lengths(leading, weight).addcmul(left, shares)
    return _with_likely_words(var, hidden, weight, logits)


def _leading(hidden: Tensor, surveyed: Tensor) -> tuple[Tensor, Tensor]:
    """The leading mixtures of the hidden columns; and the variance that they leave to the surveyed words.

    Each is taken out before the next is sought, so the total holds however roughly they are found.
    """
    found = []
    for _ in range(_directions(int(hidden.shape[0]))):
        mixture, along = _strongest(surveyed)
        found.append((hidden * mixture).sum(0))
        hidden, surveyed = hidden - mixture * found[-1], surveyed - mixture * along
    return torch.stack(found), surveyed.square().sum(-1, keepdim=True).sum(0)


def _strongest(surveyed: Tensor) -> tuple[Tensor, Tensor]:
    """The mixture of the columns that moves the surveyed words most, and how it moves them."""
    along = surveyed.sum(0)
    for _ in range(_POWER_STEPS):
        mixture = (surveyed * along).sum(-1, keepdim=True)
        mixture = mixture / root(mixture.square().sum(0))
        along = (surveyed * mixture).sum(0)
    return mixture, along


def _toward_fitted(hidden: Tensor, weight: Tensor, fitted: Tensor) -> Tensor:
    """Columns measure many small directions well, and one large one badly. That takes the fitted variance."""
    stride = _stride(weight.shape[0])
    surveyed = coarsely(lambda columns: F.linear(columns, weight[::stride].contiguous()), hidden)
    mixture, along = _strongest(surveyed)
    parts = along.square(), surveyed.square().sum(0), fitted[..., ::stride]
    strongest, seen, wanted = (x.sum(-1, keepdim=True) + TINY for x in parts)
    scale = root(1 + (wanted / seen - 1) * (strongest / seen))
    return hidden + mixture * (scale - 1) * (hidden * mixture).sum(0)


def _with_likely_words(var: Tensor, hidden: Tensor, weight: Tensor, logits: Tensor) -> Tensor:
    scores, words = logits.topk(heuristics.LIKELY_WORDS)
    own = (F.embedding(words, weight) @ hidden.movedim(0, -1)).square().sum(-1)
    # The less likely half fades out, so that nothing jumps when two words change places.
    lead = finite(scores) - finite(scores[..., -1:])
    trust = (lead / lead[..., heuristics.LIKELY_WORDS // 2, None].clamp_min(1e-12)).clamp_max(1)
    return var.scatter(-1, words, var.gather(-1, words).lerp(own, trust))
