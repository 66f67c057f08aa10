"""The format of pickles. They name public classes only, so that the code can move."""

from typing import Any

from avp_fx.core.errors import AvpError

FORMAT = 4


def checked(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled state without its format number, which format 1 did not have."""
    if state.get("format", 1) > FORMAT:
        raise AvpError(
            f"This was saved in format {state['format']}, and {FORMAT} is the newest known. Upgrade avp_fx."
        )
    return {name: part for name, part in state.items() if name != "format"}


class Stored:
    """For a class whose attributes are tensors, modules, plain values or public classes."""

    def __getstate__(self) -> Any:
        state: Any = super().__getstate__()
        return {**state, "format": FORMAT}

    def __setstate__(self, state: Any) -> None:
        vars(self).update(checked(state))
