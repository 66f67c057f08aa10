"""What `net.tune` fits, as part of a transformed module's state."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from avp_fx.core.errors import AvpError
from avp_fx.core.storage import Stored
from avp_fx.estimators.fitted import Recipe

PREFIX = "tuning."
FORMAT = 1
"""Of the keys, and of the formulas that the constants were fitted to."""
UNTUNED = "untuned"
_WORDS_AT_ONCE = 2**20


class Measured(NamedTuple):
    """One plan's figures on the rows that were kept back. NaN where there is nothing to measure."""

    cost: float
    """In forward passes, with bfloat16 counted at a third."""
    worth: float
    bias: float
    info_worth: float
    unlike_worth: float
    """This and the next two are on distorted copies of those rows."""
    unlike_bias: float
    unlike_info_worth: float


class Tuning(Stored, nn.Module):
    """Tensors by name. They are no buffers, as their names hold module paths and `to` must not round them."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.tensors = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}

    @classmethod
    def of(
        cls, recipe: Recipe | None, model: nn.Module, others: Iterable[Tensor], **groups: Mapping[str, Tensor]
    ) -> "Tuning":
        tensors = {"format": torch.tensor(FORMAT), "weights": fingerprint(model)}
        tensors["other_weights"] = checksums(others)
        tensors |= {} if recipe is None else {"recipe": torch.tensor([*map(int, recipe)])}
        return cls(tensors | {f"{group}.{k}": x for group, own in groups.items() for k, x in own.items()})

    def group(self, group: str) -> dict[str, Tensor]:
        return _within(self.tensors, f"{group}.")

    @property
    def recipe(self) -> Recipe | None:
        """None where the untuned plan was the best."""
        if "recipe" not in self.tensors:
            return None
        *flags, rank = self.tensors["recipe"].tolist()
        return Recipe(*map(bool, flags), rank)  # type: ignore[call-arg]

    @property
    def measured(self) -> dict[str, Measured]:
        """For each plan that was tried."""
        return {name: Measured(*x.tolist()) for name, x in self.group("measured").items()}

    def described(self) -> list[str]:
        """For the notes of a plan."""
        if not (measured := self.measured):
            return ["net.tune kept the untuned plan, which is exact or as cheap as any other."]
        verdict = (
            f"chose {self.recipe}"
            if self.recipe is not None
            else "kept the untuned plan, as no other surely gains"
        )
        lines = [f"net.tune {verdict}. It measured on the rows that it kept back (and on distorted copies):"]
        for name, x in measured.items():
            figures = f"worth {x.worth:.0f} ({x.unlike_worth:.0f}), bias {x.bias:.2f} ({x.unlike_bias:.2f})"
            if not math.isnan(x.info_worth):
                figures += f", information worth {x.info_worth:.0f} ({x.unlike_info_worth:.0f})"
            lines.append(f"  {name}: {x.cost:.1f} passes, {figures}")
        return lines

    def has_tensors(self, others: Iterable[Tensor]) -> bool:
        """Whether the weights outside the `state_dict`, such as a closure's, are those of the fit."""
        return torch.equal(self.tensors["other_weights"], checksums(others))

    def belongs_to(self, model: nn.Module) -> bool:
        return torch.equal(self.tensors["weights"], fingerprint(model))

    def for_converted(self, model: nn.Module) -> "Tuning":
        """For the same weights in another type."""
        return Tuning(self.tensors | {"weights": fingerprint(model)})

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: x.clone() for name, x in self.tensors.items()})

    def _load_from_state_dict(self, *_: Any) -> None:
        """`restored_tuning` has read them."""

    def extra_repr(self) -> str:
        return UNTUNED if self.recipe is None else str(self.recipe)


def _within(tensors: Mapping[str, Tensor], start: str) -> dict[str, Tensor]:
    return {key.removeprefix(start): x for key, x in tensors.items() if key.startswith(start)}


def restored_tuning(state: Mapping[str, Tensor], prefix: str) -> Tuning | None:
    """The one that a `state_dict` holds, if it holds one."""
    if not (tensors := _within(state, prefix + PREFIX)):
        return None
    if not {"format", "weights", "other_weights"} <= tensors.keys() or int(tensors["format"]) > FORMAT:
        raise AvpError(
            f'The "{PREFIX}" entries are incomplete, or newer than format {FORMAT}. Upgrade avp_fx, or leave '
            "those keys out and call net.tune again."
        )
    return Tuning(tensors)


def fingerprint(model: nn.Module) -> Tensor:
    """A checksum of each weight's and buffer's bits as float32, on any device."""
    stored = {**model.state_dict(), **dict(model.named_buffers())}  # some buffers are not persistent
    tensors = (x for x in stored.values() if isinstance(x, Tensor) and not x.is_meta)
    return torch.tensor([*map(_checksum, map(_words, tensors))], dtype=torch.int64, device="cpu")


def checksums(tensors: Iterable[Tensor]) -> Tensor:
    """Of those that could be weights, in no order."""
    found = {_checksum(_words(x)) for x in tensors if x.is_floating_point() and x.numel() > 1}
    return torch.tensor(sorted(found), dtype=torch.int64, device="cpu")


def _words(tensor: Tensor) -> Iterable[Tensor]:
    dense = (
        tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_sparse().coalesce().values()
    )
    flat = (torch.view_as_real(dense) if dense.is_complex() else dense).reshape(-1)
    return (piece.float().contiguous().view(torch.int32) for piece in flat.split(_WORDS_AT_ONCE))


def _checksum(pieces: Iterable[Tensor]) -> int:
    total = 0
    for piece in pieces:
        places = torch.arange(1, 2 * len(piece), 2, device=piece.device) if len(piece) else 1
        total = (total * 1_000_003 + int((piece * places).sum())) % (2**61 - 1)
    return total
