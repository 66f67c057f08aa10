"""Notices when anything that a capture read has changed in a way that its graph would not follow."""

import threading
from collections.abc import Collection
from typing import Any

from torch import Tensor

from avp_fx.passes.capture.observing import Observation, Rehearsal
from avp_fx.runtime.reads import Reads
from avp_fx.runtime.survey import TENSORS, Survey


class Watch:
    """Tests in three steps, each dearer and rarer than the last.

    1. Is every object that was read still the same object? Nearly all calls end here.
    2. If not, are the new ones equal to the old?
    3. If not, and what differs is state that the model writes itself, such as a counter or a log:
       does an eager run still make the same calls of PyTorch, on the same tensors?
    """

    def __init__(
        self,
        rehearsal: Rehearsal,
        observation: Observation,
        settings: Any = None,
        constants: Collection[Tensor] = (),
        frozen: bool = False,
    ) -> None:
        self._rehearsal, self._settings, self._calls = rehearsal, settings, observation.calls
        self._reads = Reads(rehearsal.model, observation, constants, frozen)
        self._written: set[str] = set()
        self._stale, self._lock = False, threading.RLock()
        known = None
        # A function that is found names further attributes.
        while known != (known := len(self._reads.names)):
            self._survey = self._surveyed()

    def is_still(self) -> bool:
        """The first step alone, which runs none of the user's code."""
        return self._survey.tripwire.is_still() and not self._stale

    def changed(self) -> bool:
        if self.is_still():
            return False
        with self._lock:
            self._stale = self._stale or not self._still_applies()
            return self._stale

    def _still_applies(self) -> bool:
        now = self._surveyed()
        if differences := now.differences(self._survey):
            if TENSORS in differences or not self._is_idle(differences - now.unnamed - self._survey.unnamed):
                return False
            now = self._surveyed()
        self._survey = now
        return True

    def _is_idle(self, paths: set[str]) -> bool:
        """Whether a run itself writes to all these paths, and computes the same whatever they hold."""
        clone = self._rehearsal.clone()
        settings = clone.rebound(self._settings)
        before = None if paths <= self._written else Survey(clone.root, settings, self._reads)
        try:
            again = self._rehearsal.observed(clone)
        except Exception:  # the next capture reports it
            return False
        if before is not None:
            self._written |= Survey(clone.root, settings, self._reads).writes_since(before)
        return again.calls == self._calls and self._reads.has_same_origins(again) and paths <= self._written

    def _surveyed(self) -> Survey:
        return Survey(self._rehearsal.model, self._settings, self._reads)
