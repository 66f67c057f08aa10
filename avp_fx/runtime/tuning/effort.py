"""Shares a fixed amount of work among the parts of a fit, so that it takes minutes on a model of any size."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from avp_fx.core.errors import OptionError
from avp_fx.passes.pipeline import Compilation
from avp_fx.runtime.tuning.examples import Example, Examples

LEAST_ROWS = 4
# In multiply-adds of plain forward passes. Two cores do about 10¹¹ a second.
_JUDGING_WORK, _SOLVING_WORK, _LESSON_WORK, _STEP_WORK = 1.6e12, 4e11, 2e12, 4e11
# Contexts start far from their best on a map, and near it on a transformer.
_STEPS_FOR_A_MAP = 3
# A small model gains nothing from more.
_MOST_ROWS, _MOST_KEPT_ROWS, _MOST_STEPS, _MOST_EPOCHS, _MOST_COPIES = 4096, 256, 2000, 12, 4
_MOST_JUDGING_SAMPLES, _USUAL_SAMPLES, _LEAST_SAMPLES = 512, 32, 16
# The errors of many entries average out, so a large output is judged on fewer samples.
_JUDGED_VALUES = 2**21
# A step needs this much work to outweigh its operators' starts, and so many positions for each weight read.
_LEAST_STEP_WORK, _LEAST_POSITIONS = 3e8, 64
# The closed form keeps a few tensors for every node, and a lesson a few for each output.
_MOST_SOLVED_ENTRIES, _MOST_LESSON_ENTRIES = 2**25, 2**26
# On fewer output entries, gradient descent learns the rows by heart. A vocabulary has too many
# classes for so few rows, and which of them are in doubt shows only in columns.
_LEAST_ENTRIES_TO_LEARN_FROM, _MOST_CLASSES_TO_LEARN = 2**13, 2**13


class Effort(NamedTuple):
    groups: Sequence[Example]
    kept_back: Sequence[int]
    """This and the next are places among the groups."""
    taught: Sequence[int]
    judging_samples: int
    """In each half."""
    solving_rows: int
    solving_samples: int
    lessons: int
    lesson_samples: int
    steps: int


def most_rows(state: Compilation, rows_captured: int) -> int:
    """More would not be used."""
    affordable = _LESSON_WORK / (_LEAST_SAMPLES * state.forward.per_row(rows_captured))
    return int(min(_MOST_ROWS, max(8 * LEAST_ROWS, affordable)))


def shared_out(state: Compilation, examples: Examples, calls: Sequence[Example]) -> Effort:
    total, graph = sum(map(examples.rows, calls)), state.untuned.design.graph
    if total < LEAST_ROWS:
        unit = "rows" if examples.are_rows_apart else "batches, as the rows of each cannot be taken apart"
        raise OptionError(
            f"tune needs at least {LEAST_ROWS} {unit}, and found {total}: it keeps some back to judge the "
            "fit. Pass more inputs. A few dozen are usual."
        )
    # The planner's rows are all that is independent, which may be each token.
    scale, work = (
        state.facts.row_count / examples.captured_rows,
        state.forward.per_row(examples.captured_rows),
    )
    outputs = [graph.nodes[n] for n in graph.outputs]
    entries = scale * sum(node.size for node in outputs)
    layers = (x for x in graph.nodes if x.is_product and x.kind == "linear")
    positions = scale * max((x.size / math.prod(x.along(x.features)) for x in layers), default=1)
    size = math.ceil(max(_LEAST_STEP_WORK / work, _LEAST_POSITIONS / positions))
    least = 1 if examples.takes(examples.picked(calls[0], slice(1))) else 2
    size = max(least, min(size, total // 8))
    groups = _grouped(examples, calls, size, most_rows(state, examples.captured_rows))
    rows = sum(map(examples.rows, groups)) / len(groups)

    classes = max(math.prod(node.along(node.features)) for node in outputs)
    learns = entries * total >= _LEAST_ENTRIES_TO_LEARN_FROM and classes <= _MOST_CLASSES_TO_LEARN
    most_kept = min(_MOST_KEPT_ROWS, _JUDGING_WORK / (3 * _USUAL_SAMPLES * work)) / rows
    kept = max(min(2, len(groups) // 2), int(min(len(groups) * (1 / 4 if learns else 3 / 4), most_kept)))
    kept_back = [(2 * place + 1) * len(groups) // (2 * kept) for place in range(kept)]
    taught = [place for place in range(len(groups)) if place not in kept_back]
    enough = max(2 * _USUAL_SAMPLES, min(_MOST_JUDGING_SAMPLES, _JUDGED_VALUES / (kept * rows * entries)))
    judging = _samples(_JUDGING_WORK / (3 * kept * rows * work), enough)

    solving_rows = _MOST_SOLVED_ENTRIES / (scale * sum(node.size for node in graph.nodes))
    solving_rows = int(max(2, min(solving_rows, _SOLVING_WORK / (_LEAST_SAMPLES * work))))
    solving = _samples(_SOLVING_WORK / (min(solving_rows, total) * work), 2 * _USUAL_SAMPLES)

    each = _samples(_LESSON_WORK / (2 * len(taught) * rows * work), _USUAL_SAMPLES)
    lessons = min(_LESSON_WORK / (each * work), _MOST_LESSON_ENTRIES / max(1, entries)) / rows
    lessons = int(max(2, min(lessons, _MOST_COPIES * len(taught))))
    steps = min(_STEP_WORK / (rows * work), _MOST_EPOCHS * lessons)
    steps *= _STEPS_FOR_A_MAP if any(node.pooling.positions for node in outputs) else 1
    steps = int(min(steps, _MOST_STEPS)) if learns else 0
    return Effort(groups, kept_back, taught, judging, solving_rows, solving, lessons, each, steps)


def _samples(affordable: float, most: float) -> int:
    return 2 ** int(math.log2(min(max(affordable, _LEAST_SAMPLES), most)))


def _grouped(examples: Examples, calls: Sequence[Example], size: int, most: int) -> list[Example]:
    """Of `size` rows where the calls allow it, and evenly thinned to `most` rows in all."""
    groups: list[Example] = []
    for call in calls:
        for start in range(0, examples.rows(call), size):
            group = examples.picked(call, slice(start, start + size))
            fits = groups and examples.rows(groups[-1]) + examples.rows(group) <= size
            if fits and examples.are_alike(groups[-1], group):
                group = examples.joined([groups.pop(), group])
            groups.append(group)
    taken = [group for group in groups if examples.takes(group)]
    taken = taken if len(taken) > 1 else list(calls)
    if len(taken) < 2:
        raise OptionError(
            "tune cannot take these inputs a few rows at a time, as the model depends on its batch size. "
            f"Pass a loader with at least {2 * LEAST_ROWS} batches."
        )
    return taken[:: math.ceil(len(taken) * size / most)]
