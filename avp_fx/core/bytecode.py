"""Whose a function's code is, and which names it reads."""

import dis
import os
import site
import sysconfig
from functools import lru_cache
from itertools import pairwise
from types import CodeType
from typing import NamedTuple

from avp_fx.core import private

_INSTALLED = tuple(f"{x}{os.sep}" for x in (*site.getsitepackages(), site.getusersitepackages()))
_PYTHON = (f"{sysconfig.get_path('stdlib')}{os.sep}", "<frozen")
_NUMPY = tuple(f"{folder}numpy{os.sep}" for folder in _INSTALLED)
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME")
_LOADS = (*_VARIABLES, "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "LOAD_DEREF", "IMPORT_FROM")
_STORES = ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "STORE_GLOBAL", "STORE_DEREF")
_LOGGING = ("append", "appendleft", "extend", "clear")


class Names(NamedTuple):
    read: frozenset[str]
    """Attributes, variables, and strings that could name an attribute."""
    globals: frozenset[str]
    written: frozenset[str]
    """Those that lead to something it writes, as in `self.calls += 1` or `log.append(x)`."""


@lru_cache(4096)
def is_users(file: str) -> bool:
    """Whether a file belongs to a model or its libraries, and not to Python, PyTorch, NumPy or avp_fx."""
    is_pythons = file.startswith(_PYTHON) and not file.startswith(_INSTALLED)
    return not (is_pythons or file.startswith(private.FOLDERS + _NUMPY))


def is_installed(file: str) -> bool:
    return file.startswith(_INSTALLED) or not is_users(file)


def defines_model(file: str) -> bool:
    """Whether its code reads a model's settings: the user's does, and so do PyTorch's layers."""
    return is_users(file) or private.defines_layers(file)


@lru_cache(4096)
def names(code: CodeType) -> Names:
    """With those of the functions that it defines."""
    instructions = list(dis.get_instructions(code))
    targets = [
        x for x in instructions if x.opname in _STORES or (x.opname in _LOADS and x.argval in _LOGGING)
    ]
    # The loads that lead to a target are those that start where it does in the source.
    starts = {_start(x) for x in targets} - {None}
    loads = [x for x in instructions if x.opname in _LOADS]
    reads = [x for x in loads if _start(x) not in starts]
    strings = {x for x in code.co_consts if isinstance(x, str) and x.isidentifier()}
    for before, x in pairwise(x for x in instructions if x.opname != "EXTENDED_ARG"):
        if x.opname == "MATCH_CLASS":  # the attributes in `case Config(a, rate=b)`
            strings |= {*before.argval, *["__match_args__"] * bool(x.arg)}
    named = {x.argval for x in reads} | strings
    own = named, {x.argval for x in reads if x.opname in _VARIABLES}, {x.argval for x in loads + targets}
    inner = [names(x) for x in code.co_consts if isinstance(x, CodeType)]
    read, variables, mentioned = (frozenset().union(*group) for group in zip(own, *inner, strict=True))
    return Names(read, variables, mentioned - read)


@lru_cache(4096)
def assigned_globals(code: CodeType) -> frozenset[str]:
    return frozenset(x.argval for x in dis.get_instructions(code) if x.opname == "STORE_GLOBAL")


@lru_cache(4096)
def imports(code: CodeType) -> frozenset[str]:
    """The modules that it imports as it runs, with the leading dots of a relative import."""
    steps = [x for x in dis.get_instructions(code) if x.opname != "EXTENDED_ARG"]
    pairs = zip(steps, steps[2:], strict=False)
    return frozenset("." * level.argval + x.argval for level, x in pairs if x.opname == "IMPORT_NAME")


def file_of(module: object) -> str:
    """Empty if it has none. `runpy` may leave a `Path` there."""
    return str(getattr(module, "__dict__", {}).get("__file__") or "")


def _start(instruction: dis.Instruction) -> tuple[int | None, int] | None:
    at = instruction.positions
    return None if at is None or at.col_offset is None else (at.lineno, at.col_offset)
