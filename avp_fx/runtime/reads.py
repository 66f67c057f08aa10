"""The names and tensors that the code of one capture reads, and how its graph holds each tensor."""

from collections.abc import Collection
from types import CodeType

from torch import Tensor, nn

from avp_fx.core import bytecode
from avp_fx.passes.capture.observing import Observation, memory_of

_BY_COMPUTED_NAME = {"getattr", "hasattr", "vars", "__dict__", "asdict", "astuple", "attrgetter", "eval"}


class Reads:
    def __init__(
        self, model: nn.Module, observation: Observation, constants: Collection[Tensor], frozen: bool
    ) -> None:
        self.ran, self.tensors, self.frozen = observation.code, observation.tensors, frozen
        self.numbers, self._lifted = observation.numbers, {memory_of(x) for x in constants}
        self._used, self.environment = observation.used, observation.environment
        weights = (*model.parameters(), *model.buffers())
        held = {key for key, x in self.tensors.items() if self.is_lifted(x) or self.is_baked(x)}
        held.update(map(id, weights))
        self._origins = {n: origin for n, (key, origin) in enumerate(observation.origins) if key in held}
        for weight in weights:
            # The graph finds it in the model's tables, and one that is replaced should be freed.
            if not self.is_lifted(weight) and id(weight) not in self.numbers:
                self.tensors.pop(id(weight), None)
        self.names: set[str] = {"forward", "__call__"}
        self.written: set[str] = set()
        self.computes_names = self.reads_requires_grad = False
        self.code: set[CodeType] = set()
        for code in self.ran:
            self.follows(code)

    def follows(self, code: CodeType) -> bool:
        """The user's own functions count even if they did not run, as other sizes may call them."""
        if code not in self.code and (code in self.ran or not bytecode.is_installed(code.co_filename)):
            found = bytecode.names(code)
            self.code.add(code)
            self.names |= found.read
            self.written |= found.written
            if bytecode.is_users(code.co_filename):
                self.computes_names |= bool(found.read & _BY_COMPUTED_NAME)
                self.reads_requires_grad |= "requires_grad" in found.read
        return code in self.code

    def has_same_origins(self, other: Observation) -> bool:
        """Whether a run with the same calls also took the same tensors, wherever the graph holds one."""
        return all(other.origins[place][1] == origin for place, origin in self._origins.items())

    def is_lifted(self, tensor: Tensor) -> bool:
        """Whether the graph takes it as a constant of its own."""
        memory = memory_of(tensor)
        return memory in self._lifted and (memory != 0 or id(tensor) in self.tensors)

    def is_baked(self, tensor: Tensor) -> bool:
        """Whether the graph may hold a copy of its values."""
        if not self.is_lifted(tensor):
            return id(tensor) in self.numbers or (id(tensor) in self._used and id(tensor) in self.tensors)
        return self.frozen or id(tensor) in self.numbers
