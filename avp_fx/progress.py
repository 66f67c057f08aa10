"""Progress bars."""

from collections.abc import Iterable, Iterator
from operator import length_hint
from typing import TypeVar

from torch.hub import tqdm

Item = TypeVar("Item")


def with_progress(items: Iterable[Item], label: str, shown: bool) -> Iterator[Item]:
    with tqdm(total=length_hint(items) or None, disable=not shown, desc=label, leave=False) as bar:
        for item in items:
            yield item
            bar.update(1)
