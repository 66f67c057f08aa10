"""`add_dropout`: a view of a model with dropout that it was not built with."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor, nn

from avp_fx.core.errors import OptionError
from avp_fx.core.options import require_fraction
from avp_fx.core.storage import Stored
from avp_fx.runtime.noisy_view import sharing_view

_LAYERS: tuple[type, ...] = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_LAYERS += nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d


class AddedDropout(Stored, nn.Dropout):
    def forward(self, input: Tensor, hooked: bool = False) -> Tensor:
        # Its layer may call all of its own children in turn.
        return super().forward(input) if hooked else input

    @classmethod
    def drop_input(cls, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        values = [*args, *kwargs.values()]
        places = [place for place, x in enumerate(values) if isinstance(x, Tensor) and x.is_floating_point()]
        if not places:
            raise OptionError(
                f"Dropout cannot go before this {type(layer).__name__}, which takes no floating-point tensor."
            )
        values[places[0]] = layer.get_submodule("added_dropout")(values[places[0]], hooked=True)
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))


def add_dropout(model: nn.Module, p: float, before: str | Sequence[str] | None = None) -> nn.Module:
    """A view of `model`, sharing its weights, with dropout on the first floating input of some submodules.

    `before` holds their names, or patterns such as "blocks.*.mlp", in which `*` stops at a dot. By
    default it is the last linear or convolutional layer.
    """
    require_fraction("p", p)
    view = sharing_view(model)
    modules = dict(view.named_modules())
    if before is None:
        before = [name for name, module in modules.items() if isinstance(module, _LAYERS)][-1:]
    for pattern in [before] if isinstance(before, str) else before:
        if not (layers := [module for name, module in modules.items() if _matches(name, pattern)]):
            raise OptionError(
                f"before={pattern!r} matches no submodule. Their names include {list(modules)[1:21]}."
            )
        for layer in layers:
            while type(layer) is nn.Sequential:
                layer = layer[0]
            if not hasattr(layer, "added_dropout"):
                layer.register_forward_pre_hook(AddedDropout.drop_input, with_kwargs=True)
            layer.added_dropout = AddedDropout(p).train(layer.training)
    return view


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))
