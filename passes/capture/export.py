"""Turns a model and one call of it into a functional ATen graph that holds all of its noise."""

import logging
import traceback
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.overrides import TorchFunctionMode

from avp_fx.core import private
from avp_fx.core.autocast import Autocast, under_autocast
from avp_fx.core.cloning import Clone
from avp_fx.core.errors import AvpError, CaptureError
from avp_fx.core.keywords import parted, select_keywords
from avp_fx.core.numerics import root
from avp_fx.core.options import Select
from avp_fx.core.structure import Template, split
from avp_fx.passes import editing
from avp_fx.passes.capture.blocks import Blocks
from avp_fx.passes.capture.casts import explicit_casts
from avp_fx.passes.capture.control_flow import expose_branches
from avp_fx.passes.capture.eager import generators_kept
from avp_fx.passes.capture.fused import unfused
from avp_fx.passes.capture.generators import SeededDraws, require_open_draws, seeded_states
from avp_fx.passes.capture.likelihoods import LIKELIHOODS
from avp_fx.passes.capture.modes import Modes
from avp_fx.passes.capture.observing import Observation, Rehearsal, memory_of
from avp_fx.passes.capture.sites import Rates, expose_draws, expose_dropout
from avp_fx.passes.capture.splicing import repeated_modules, splice
from avp_fx.passes.capture.views import is_functional, spell_out_views
from avp_fx.rules.noise import gaussian
from avp_fx.rules.sparse import PRODUCTS, as_sparse_product

log = logging.getLogger("avp_fx.passes")
Slot = tuple[dict[str, Tensor], str]
"""Where a weight lives: a table of the user's model, and its key there."""


class Call(NamedTuple):
    """One call's arguments. Each uncertain input stands in `tensors` as its mean, then its variance."""

    template: Template
    uncertain: tuple[bool, ...]
    tensors: Sequence[Tensor]
    autocast: Autocast = ()

    def arguments(self, tensors: Sequence[Tensor], draw: Callable[[Tensor, Tensor], Tensor]) -> Any:
        queue = iter(tensors)
        filled = (draw(next(queue), next(queue)) if two else next(queue) for two in self.uncertain)
        return self.template.filled(filled)


class Captured(NamedTuple):
    module: fx.GraphModule
    """Takes the tensors in `slots`, then the call's, and returns the tensors of the output."""
    slots: Sequence[Slot]
    constants: Collection[Tensor]
    """Those of the weights that are no parameter or buffer of the model."""
    output: Template
    sample: Callable[[Sequence[Tensor]], list[Tensor]]
    """From a call's tensors to the output's, by one noisy run of the user's own code, without `rates`."""
    rehearsal: Rehearsal
    observation: Observation

    @property
    def examples(self) -> list[Tensor]:
        return [node.meta["val"] for node in self.module.graph.find_nodes(op="placeholder")]

    @property
    def inputs(self) -> list[Tensor]:
        return self.examples[len(self.slots) :]

    def weights(self) -> list[Tensor]:
        """As they are now."""
        return [table[name] for table, name in self.slots]

    def symbols(self, tensors: Sequence[Tensor]) -> dict[sympy.Symbol, int]:
        """The value of each symbolic size, in a call with these inputs."""
        sizes = ([n for x in group for n in x.shape] for group in (self.inputs, tensors))
        pairs = zip(*sizes, strict=True)
        return {symbol: size for traced, size in pairs if (symbol := private.expression(traced)).is_symbol}


class _Exportable(TorchFunctionMode):
    """Spells out what export does not follow.

    That is `.data`, through which Bayesian layers often draw noise; sparse products; some losses; and
    calls that a GPU fuses.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if func in PRODUCTS and len(args) == 2 and [x.layout for x in args].count(torch.strided) == 1:
            return as_sparse_product(*args)
        if func in LIKELIHOODS and (loss := LIKELIHOODS[func](*args, **(kwargs or {}))) is not NotImplemented:
            return loss
        return unfused(func, args, kwargs)(*args, **(kwargs or {}))


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, run: Callable[..., list[Tensor]]) -> None:
        super().__init__()
        self.model, self.run = model, run

    def forward(self, *tensors: Tensor) -> list[Tensor]:
        return self.run(tensors)

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        """Global hooks are meant for the user's modules."""
        return self.forward(*tensors)


def capture(
    model: nn.Module,
    modes: Modes,
    call: Call,
    varying: list[set[int]],
    select: Select,
    rates: Rates,
    few_rows: Call | None = None,
) -> Captured:
    """`varying` lists, for each tensor of the call, the axes whose size the graph should not fix.

    Eager runs take `few_rows` in place of a call that is too large for them.
    """
    keywords = select_keywords(select)
    templates: list[Template] = []
    examples = tuple(_example(tensor) for tensor in call.tensors)
    call = call._replace(tensors=examples)

    @under_autocast(call.autocast)
    def run(clone: Clone, tensors: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = call.arguments(tensors, _perturbed)
        kwargs, selects = parted(keywords, kwargs)
        with modes.forcing():
            output = clone(*args, **kwargs)
        results, template = split(
            output if select is None else clone.rebound(select)(output, **selects), "output"
        )
        templates[:] = [template]
        return results

    rehearsed = examples if few_rows is None else tuple(map(_example, few_rows.tensors))
    rehearsal = Rehearsal(model, modes.training, lambda clone: run(clone, [x.clone() for x in rehearsed]))
    observation = rehearsal.observed()
    seeded = seeded_states(rehearsal, observation)
    draws = partial(SeededDraws, seeded) if observation.draws else nullcontext
    observation.output = None

    def sample(tensors: Sequence[Tensor]) -> list[Tensor]:
        with draws():
            return run(rehearsal.clone(), [x.clone() for x in tensors])

    def exported(repeated: Mapping[nn.Module, int]) -> tuple[ExportedProgram, Clone]:
        clone = Clone(model, modes.training)
        blocks = Blocks(
            {x: repeated[original] for x, original in clone.originals.items() if original in repeated}
        )

        def traced(tensors: Sequence[Tensor]) -> list[Tensor]:
            with _Exportable(), draws():
                return blocks.checked(run(clone, tensors))

        with private.no_fake_cache() if repeated else nullcontext():
            program = _functional_export(_Flat(clone.root, traced), call, varying, rates)
        if repeated:
            splice(program.graph)
        return program, clone

    # Each of these treats a call by where it stands, and so two that are alike may yet differ.
    by_place = rates or observation.draws or (modes.forced and modes.spared)
    repeated = {} if by_place else repeated_modules(model, observation)
    try:
        program, clone = exported(repeated)
    except Exception:
        if not repeated:
            raise
        log.debug("The repeated blocks are exported one by one.", exc_info=True)
        program, clone = exported({})

    module, signature = program.graph_module, program.graph_signature
    output = module.graph.output_node()
    returned = zip(output.args[0], signature.output_specs, strict=True)
    output.args = ([node for node, spec in returned if spec.kind == OutputKind.USER_OUTPUT],)
    private.resume_guards([node.meta["val"] for node in module.graph.find_nodes(op="placeholder")])
    editing.tidy(module.graph)
    require_open_draws(module, observation)
    expose_branches(module)

    constants = _live(program.constants, observation)
    slots: dict[fx.Node, Slot] = {}
    inputs = list(zip(module.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    for node, spec in inputs:
        if spec.kind == InputKind.CONSTANT_TENSOR:
            slots[node] = constants, str(spec.target)
        elif spec.kind != InputKind.USER_INPUT and node.users:
            path, _, name = str(spec.target).rpartition(".")
            owner = clone.originals[clone.root.get_submodule(path.partition(".")[2])]
            slots[node] = private.tables(owner)[spec.kind == InputKind.BUFFER], name
    expose_draws(module, rates, {node: table[name] for node, (table, name) in slots.items()})
    for node, spec in inputs:
        if spec.kind != InputKind.USER_INPUT and not node.users:
            slots.pop(node, None)
            module.graph.erase_node(node)
    used = [table[name] for table, name in slots.values() if table is constants]
    return Captured(module, list(slots.values()), used, templates[0], sample, rehearsal, observation)


def _functional_export(flat: _Flat, call: Call, varying: list[set[int]], rates: Rates) -> ExportedProgram:
    examples = tuple(call.tensors)
    shapes = [
        {axis: Dim.AUTO for axis in axes if x.shape[axis] > 1 and x.layout == torch.strided}
        for x, axes in zip(examples, varying, strict=True)
    ]
    dynamic = (tuple(shapes),) if shapes else None
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), private.whole_stack_traces():
            with generators_kept():
                program = torch.export.export(flat, examples, dynamic_shapes=dynamic, strict=False)
            with explicit_casts(program.graph_module, call.autocast):
                expose_dropout(program.graph_module, rates)
            if not call.autocast and is_functional(program.graph):
                spell_out_views(program.graph)
                return program
            with under_autocast(call.autocast):
                return program.run_decompositions({})
    except AvpError:
        raise
    except Exception as error:
        raise CaptureError(_explained(error)) from error


def _live(constants: dict[str, Any], observation: Observation) -> dict[str, Tensor]:
    """Export detaches a trainable tensor that it reaches through no module, which would cut its gradient."""

    def view(x: Tensor) -> Any:
        return memory_of(x) and (x.data_ptr(), x.dtype, x.shape, x.stride())

    trainable = {
        view(x): x for x in observation.tensors.values() if x.requires_grad and x.is_leaf and view(x)
    }
    return {name: trainable.get(view(x), x) for name, x in constants.items() if isinstance(x, Tensor)}


def _example(tensor: Tensor) -> Tensor:
    # A copy, because export merges inputs that are one tensor.
    layout = torch.contiguous_format if tensor.layout == torch.strided else None
    return tensor.detach().clone(memory_format=layout)


def _perturbed(mean: Tensor, var: Tensor) -> Tensor:
    return mean + (gaussian(var) * root(var)).to(mean.dtype)


def _explained(error: Exception) -> str:
    line = editing.source_line("".join(traceback.format_tb(error.__traceback__)))
    if "DataDependent" in type(error).__name__ or "data-dependent" in str(error):
        return (
            f"The model branches on a tensor's value, which one graph cannot hold ({line}). "
            "Compute both sides and choose with torch.where, or take the branch outside the model. "
            "avp_fx.stochastic(model) samples it as it is."
        )
    return (
        f"torch.export could not capture the model ({line}): {type(error).__name__}: "
        f"{next(iter(str(error).splitlines()), '')}\n"
        "Rewrite that line with tensor operations. avp_fx.stochastic(model) samples the model as it is."
    )
