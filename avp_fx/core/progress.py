"""What is shown on stderr: bars for loops, and after a few seconds, a line that says what a wait is for."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from tqdm.auto import tqdm

_PATIENCE, _TICK = 3.0, 1.0
# The stages that are under way, outermost first. None outside a wait.
_stages: ContextVar[list[str] | None] = ContextVar("stages", default=None)


def counted(items: Iterable[Any], task: str, shows: bool, total: int | None = None) -> Iterable[Any]:
    """Passing `disable` to tqdm would override the user's TQDM_DISABLE."""
    return tqdm(items, task, total, leave=False) if shows else items


@contextmanager
def stage(name: str) -> Iterator[None]:
    """The outermost stage starts the clock, and the innermost is shown."""
    if (stages := _stages.get()) is not None:
        stages.append(name)
        try:
            yield
        finally:
            stages.pop()
        return
    stages, done = [name], threading.Event()
    # Export and Inductor report nothing for many seconds, so another thread keeps the time.
    clock = threading.Thread(target=_show, args=(stages, done), daemon=True)
    clock.start()
    try:
        with _noting(stages):
            yield
    finally:
        done.set()
        clock.join()


@contextmanager
def stages_shown(shows: bool) -> Iterator[None]:
    """For a function that takes `progress`."""
    with _noting(_stages.get() if shows else []):
        yield


@contextmanager
def _noting(stages: list[str] | None) -> Iterator[None]:
    token = _stages.set(stages)
    try:
        yield
    finally:
        _stages.reset(token)


def _show(stages: list[str], done: threading.Event) -> None:
    start = time.monotonic()
    if done.wait(_PATIENCE):
        return

    def line() -> str:
        return f"avp_fx: {stages[-1]} [{tqdm.format_interval(time.monotonic() - start)}]"

    with tqdm(desc=line(), bar_format="{desc}", leave=False) as bar:
        while not done.wait(_TICK):
            bar.set_description_str(line())
