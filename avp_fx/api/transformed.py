"""`transform`: a model in, and out a module that returns its moments."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from avp_fx.api.tuning import fit
from avp_fx.core import private
from avp_fx.core.cloning import snapshot
from avp_fx.core.errors import AvpError, OptionError
from avp_fx.core.keywords import example_arguments
from avp_fx.core.options import Cov, Method, Options, Select
from avp_fx.core.progress import stages_shown
from avp_fx.passes.capture.export import Call, Captured
from avp_fx.passes.capture.modes import Modes
from avp_fx.passes.pipeline import Compilation
from avp_fx.results.calibration import Calibration, restored
from avp_fx.results.plan import Plan
from avp_fx.results.tuning import Tuning, restored_tuning
from avp_fx.runtime.capturing_module import CapturingModule, as_call
from avp_fx.runtime.propagator import Propagator


class Transformed(CapturingModule):
    """Takes the model's arguments, and returns its output with a `Moments` for each floating-point tensor."""

    def __init__(self, model: nn.Module, options: Options, *settings: Any) -> None:
        super().__init__(model, *settings)
        self.options = options
        self.calibration: Calibration | None = None
        self.tuning: Tuning | None = None
        self._register_hooks()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"options": vars(self.options)}
        return private.without_load_hooks(state, expect_fits, follow_weights)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(private.without_load_hooks(state, expect_fits, follow_weights))
        self.options = Options(**state["options"])
        self.tuning = getattr(self, "tuning", None)  # which formats 1 to 3 did not have
        self._register_hooks()

    def _register_hooks(self) -> None:
        self.register_load_state_dict_pre_hook(expect_fits)
        self.register_load_state_dict_post_hook(follow_weights)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = super().forward(*args, **kwargs)
        return output if self.calibration is None else self.calibration.forward(output)

    def build(self, captured: Captured, call: Call, modes: Modes, compiles: bool | None) -> Propagator:
        state = Compilation(
            captured, captured.module, self.options, self.snapshot is not None, tuning=self.tuning
        )
        program = Propagator(state, call, modes, compiles, bool(self.rates))
        self.cache.warned = self.cache.warned or program.warn_of_dropped_correlations()
        return program

    @property
    def plan(self) -> Plan:
        """The plan of the latest call."""
        if self.cache.latest is None:
            raise AvpError(
                "There is no plan before the first call. Call the module, or give transform example_inputs."
            )
        return self.cache.latest.plan

    def attribute(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        """Each noise site's share of the output's variance: what it causes alone, over the sum for all."""
        call = as_call(args, kwargs)
        self.prepared(call)
        with private.no_autocast():
            return self.cache.latest.attribute(call.tensors)

    def tune(self, *args: Any, progress: bool = True, **kwargs: Any) -> "Transformed":
        """Fits a cheaper plan to samples of the model on these inputs. It freezes the module, and returns it.

        It takes the arguments of one call with a few dozen rows, or a loader as `predict` does, and needs no
        labels. The untuned plan stays unless another surely gives more worth for its cost on rows that were
        kept back. The fit is saved in the `state_dict`, and `unfreeze` drops it. If it raises, the module is
        as it was.
        """
        if not self.options.can_be_tuned:
            raise OptionError(
                "tune chooses the covariance for itself, by matching moments. Leave cov and method out of "
                "transform."
            )
        before = self.snapshot, self.cache, self.tuning
        try:
            self.tuning = None
            with stages_shown(progress):
                self.tuning = fit(self.freeze(), args, kwargs, progress)
        except BaseException:
            self.tuning = before[2]
            vars(self).update(snapshot=before[0], cache=before[1])
            raise
        return self

    def freeze(self) -> "Transformed":
        """Answers from now on for a copy of the model as it is, and caches all that derives from its weights.

        `load_state_dict` and `to` on this module take a new copy. A fit from `tune` stays only if
        the weights are those that it was fitted to. Returns the module itself.
        """
        copied = snapshot(self.model)
        if self.tuning is not None and not self.tuning.belongs_to(copied):
            self.tuning = None
            warnings.warn(
                "The weights are not those that tune saw, so its fit is dropped. Tune again.", stacklevel=2
            )
        self.use(copied)
        return self

    def unfreeze(self) -> "Transformed":
        """Follows the model's weights again, and drops any fit from `tune`."""
        self.tuning = None
        self.use(None)
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Transformed":
        tuning, types = self.tuning, [x.dtype for x in self.model.parameters()]
        applies = tuning is not None and tuning.belongs_to(self.model)
        super()._apply(fn, recurse)
        if tuning is not None and applies and types != [x.dtype for x in self.model.parameters()]:
            self.tuning = tuning.for_converted(self.model)
        follow_weights(self)
        return self


def expect_fits(net: Transformed, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    # A calibration and a tuning belong to the weights that they were saved with.
    if any(key.startswith(prefix) for key in state):
        net.tuning = restored_tuning(state, prefix)
    net.calibration = restored(state, prefix, next((x.device for x in net.model.parameters()), None))


def follow_weights(net: Transformed, *_: Any) -> None:
    if net.snapshot is not None or net.tuning is not None:
        net.freeze()


def transform(
    model: nn.Module,
    *,
    cov: Cov = "auto",
    rank: int | None = None,
    method: Method = "moments",
    compile: bool | None = None,
    example_inputs: Any = None,
    select: Select = None,
    rates: Mapping[str, float] | None = None,
    verify: bool = True,
) -> Transformed:
    """A module that returns the mean and variance of Monte-Carlo dropout on `model`, without sampling.

    Args:
        model: In train or eval mode. It is not changed, and its weights are shared.
        cov: The form of the covariance. "auto" takes, for each node, the cheapest that keeps the
            correlations that matter; "lowrank" does so without any dense block; "full" is dense;
            "diag" drops all correlations.
        rank: The number of sketch columns, which trades time for accuracy. None picks it from the graph.
        method: "moments" matches Gaussian moments at each nonlinearity; "taylor" is first-order.
        compile: Whether to run through Inductor. None does so on CUDA once the time spent in calls says
            that it will pay, and never on a CPU. On CUDA, a shape that recurs is replayed in any case.
        example_inputs: A tensor, a tuple of arguments or a dict of keyword arguments to capture
            with now, and not at the first call. A tuple may end in a dict of `select`'s keywords.
        select: A function of the model's output. The result is that function's moments. Its
            keyword-only parameters are taken from each call, and do not reach the model.
        rates: Drop rates that override the model's, by patterns of module names. 0 turns a site off.
        verify: Whether to hold each new capture against a short run of samples. A plan that disagrees is
            replaced by a stronger one, and if none agrees, `AccuracyError` is raised.
    """
    net = Transformed(model, Options(cov, rank, method, verify), compile, select, rates)
    if example_inputs is not None:
        net.prepared(as_call(*example_arguments(example_inputs, select)))
        net.cache.latest.verify()
    return net
